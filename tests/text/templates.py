"""Real chat templates, read from the trl package, and what they print for known turns."""

import json
import re
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from itertools import takewhile
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.utils.chat_template_utils import render_jinja_template

from autodeploy.configs.schema import ChatConfig
from autodeploy.core.sampling_params import SamplingParams
from autodeploy.text.chat import Chat, ChatFormats
from autodeploy.text.detokenizer import Detokenizer
from autodeploy.text.grammar import Grammars
from autodeploy.text.reply.events import Reply
from autodeploy.text.reply.reader import ReplyReader

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
QUESTION = [{"role": "user", "content": "What now?"}]
THOUGHT = "I should look.\n\nTwice."
TEXT = "Let me check: a < b [1] {x}."
CODE = "    if a < b and c[\"k\"] != '\\n':\n\tprint(\"é & ü\", end='')\n"
_TAG = re.compile(r"<\|[\w:|\"]+\|?>|<\uff5c[^<>\s]+\uff5c>|</?(?:think|tool_call)>|<\w+\|>|\[/?[A-Z_]{4,}\]")


def tool(name, properties=None, strict=False, **schema):
    described = {key: {"description": "A value.", **each} for key, each in (properties or {}).items()}
    parameters = {"type": "object", "properties": described, **schema}
    function = {"name": name, "description": f"Does {name}.", "parameters": parameters}
    return {"type": "function", "function": function | ({"strict": True} if strict else {})}


STRING = {"type": "string"}
ROW = {"type": "object", "properties": {"id": STRING, "done": {"type": "boolean"}}}
FILTER = {"type": "object", "properties": {"rows": {"type": "array", "items": ROW}, "limit": {"type": "number"}}}
TOOLS = [
    tool("get_weather", {"city": STRING, "days": {"type": "integer"}}, required=["city"]),
    tool("get-time"),
    tool("write", {"path": STRING, "text": STRING}),
    tool("search", {"filter": FILTER, "tags": {"type": "array", "items": STRING}}),
]
PARIS = ("get_weather", {"city": "Paris", "days": 3})
NESTED = {"filter": {"rows": [{"id": "1", "done": True}], "limit": 2.5}, "tags": ["a, b", "null"]}
# Each is the reasoning, the text and the calls of a turn.
CASES = {
    "reasoning and two calls": (THOUGHT, "", [PARIS, ("get_weather", {"city": "Rome"})]),
    "text": ("", TEXT, []),
    "reasoning and text": (THOUGHT, TEXT, []),
    "text and a call": ("", TEXT, [PARIS]),
    "no arguments": ("", "", [("get-time", {})]),
    "strings like other types": ("", "", [("write", {"path": "007", "text": "true"})]),
    "nested values": ("", "", [("search", NESTED)]),
    "indented code": ("", "", [("write", {"path": "a.py", "text": CODE})]),
    "markup in a value": (
        "",
        "",
        [("write", {"path": "a</parameter>b", "text": "</arg_value> </tool_call> </think>"})],
    ),
}


def byte_tokenizer(source, with_tokens):
    """A token for each byte. With `with_tokens`, the template's tags are tokens too, as in its real tokenizer."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    if with_tokens:
        tags = sorted(set(_TAG.findall(source)))
        tokenizer.add_tokens([AddedToken(tag, special="|" in tag or "[" in tag, normalized=False) for tag in tags])
    tokenizer.chat_template = source
    return tokenizer


@dataclass
class Turn:
    prompt: str
    reply: str
    expected: tuple  # what the template printed of the reasoning, the text and the calls


class Model:
    """A chat format without weights."""

    def __init__(self, source, with_tokens=True, tokenizer=None, **config):
        self.source = source
        self.tokenizer = tokenizer or byte_tokenizer(source, with_tokens)
        ends = {self.tokenizer.eos_token_id}
        self.formats = ChatFormats(self.tokenizer, ChatConfig(**config), ends)
        self.format = self.formats.of(with_tools=True)
        self.grammars = Grammars(self.tokenizer, len(self.tokenizer), ends)

    def turn(self, reasoning, text, calls):
        """By transformers alone. None if the template rejects the turn, or leaves out its calls."""
        for count in (len(calls), 1):
            for as_text in (False, True):
                for thinking, content in ((reasoning, text), (reasoning, text or None), ("", text)):
                    turn = self._turn(thinking, content, calls[:count], as_text)
                    if turn and bool(turn.expected[2]) == bool(calls):
                        return turn
        return None

    def _turn(self, reasoning, content, calls, as_text):
        message = {"role": "assistant", "content": content, "reasoning_content": reasoning}
        if reasoning:
            message |= {"reasoning": reasoning, "thinking": reasoning}
        if calls:
            functions = [{"name": name, "arguments": json.dumps(each) if as_text else each} for name, each in calls]
            message["tool_calls"] = [
                {"id": f"abcdefgh{index}", "type": "function", "function": function}
                for index, function in enumerate(functions)
            ]
        try:
            prompt, whole = self._render(QUESTION, True), self._render([*QUESTION, message], False)
        except Exception:
            return None
        if not whole.startswith(prompt):
            # The prompt ends with what a past turn lacks, such as the opener of the reasoning.
            shared = "".join(a for a, _ in takewhile(lambda pair: pair[0] == pair[1], zip(prompt, whole, strict=False)))
            prompt = re.sub(r"<[^<>]*$", "", shared) if shared else shared
        reply = whole.removeprefix(prompt)
        printed = [call for index, call in enumerate(calls) if not index or "Rome" in reply]
        printed = printed if calls and calls[0][0] in reply else []
        return Turn(
            prompt, reply, (reasoning * (reasoning in reply), (content or "") * ((content or "") in reply), printed)
        )

    def _render(self, messages, generating):
        variables = {"bos_token": "<s>", "eos_token": "</s>", "enable_thinking": True}
        options = {"tools": TOOLS, "chat_template": self.source, "add_generation_prompt": generating}
        return render_jinja_template([messages], **options, **variables)[0][0]

    def parse(self, prompt, reply, tools=TOOLS):
        return summary(self.format.parse(prompt, reply, tools))

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def prompt(self, messages=QUESTION, **fields):
        return self.formats.prompt(Chat(messages, **fields))

    def read(self, reply, is_cut=False, params=None, **fields):
        """The reader after a reply has come token by token, as a text or as ids."""
        params = params or SamplingParams()
        reader = ReplyReader(self.format.rules(self.prompt(**{"tools": TOOLS, **fields}), params))
        detokenizer = Detokenizer(self.tokenizer, [], params, self.format.markers.texts)
        for token in self.encode(reply) if isinstance(reply, str) else reply:
            detokenizer.push(token)
        detokenizer.finish()
        for piece in detokenizer.pieces:
            reader.feed(piece)
        reader.finish(is_cut)
        return reader

    def matcher(self, params=None, **fields):
        return self.grammars.matcher(self.format.constrain(self.prompt(**fields), params or SamplingParams()))

    def allows(self, reply, params=None, **fields):
        """Whether the grammar lets the model write this and stop."""
        matcher = self.matcher(params, **fields)
        for token in self.encode(reply):
            matcher.advance(token)
        return not matcher.error and matcher.state.is_accepting()


def model(name, with_tokens=True, **config):
    """One of trl's templates. It is shared, so change nothing in it."""
    return _model(name, with_tokens, **config)


@cache
def _model(name, with_tokens, **config):
    return Model((FOLDER / f"{name}.jinja").read_text(), with_tokens, **config)


def summary(message):
    """The reasoning, the text and the calls of a message, or of a reader's events."""
    if isinstance(message, ReplyReader):
        message = Reply.of(message.events).message()
    calls = [(call["function"]["name"], _loads(call["function"]["arguments"])) for call in message["tool_calls"]]
    return message["reasoning_content"] or "", message["content"] or "", calls


def _loads(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments


def same_calls(first, second):
    """Python takes True for 1."""
    return json.dumps(first, sort_keys=True) == json.dumps(second, sort_keys=True)


def _call(call_id, name, arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


# As agents send it. Each word in capitals must reach the prompt.
MESSY = [
    {"role": "system", "content": "ALPHA"},
    {"role": "developer", "content": "BRAVO"},
    {"role": "user", "content": "CHARLIE"},
    {"role": "user", "content": [{"type": "text", "text": "DELTA"}]},
    {
        "role": "assistant",
        "content": "ECHO",
        "reasoning_content": "Hm.",
        "tool_calls": [
            _call("call_0123456789abcdef01234567", "get_weather", '{"city": "FOXTROT"}'),
            _call("toolu_01A09q90qw90lq917835lq9", "get_weather", '{"city": "GOLF"}'),
            _call("3", "get-time", ""),
        ],
    },
    {"role": "tool", "tool_call_id": "toolu_01A09q90qw90lq917835lq9", "content": "INDIA"},
    {"role": "tool", "tool_call_id": "call_0123456789abcdef01234567", "content": "HOTEL"},
    {"role": "tool", "tool_call_id": "3", "content": "JULIET"},
    {"role": "system", "content": "KILO"},
    {"role": "assistant", "content": None, "reasoning_content": "Only thought."},
    {"role": "user", "content": "LIMA"},
]
MESSY_WORDS = re.findall(r"\b[A-Z]{4,}\b", json.dumps(MESSY))
