import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from autodeploy import SamplingParams
from autodeploy.text.grammar import Grammars
from autodeploy.text.tool_calls import grammar, plain_length, split

F, G = '{"name": "f", "arguments": {"a": "</tool_call>é"}}', '{"name": "g", "parameters": {}}'
CALL_F, CALL_G = ("f", {"a": "</tool_call>é"}), ("g", {})


def parsed(text):
    content, calls = split(text, ["f", "g"])
    return content, [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in calls]


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (f"<tool_call>\n{F}\n</tool_call>\n<tool_call>\n{G}\n</tool_call>", "", [CALL_F, CALL_G]),
        (f"Let me see.\n\n<tool_call>{F}", "Let me see.", [CALL_F]),
        (f"<tool_call>{F}</tool_call><tool_call>{{", "<tool_call>{", [CALL_F]),
        (f"<|python_tag|>{G}; {F}", "", [CALL_G, CALL_F]),
        (f" {G}", "", [CALL_G]),
    ],
)
def test_calls_are_found(text, content, calls):
    assert parsed(text) == (content, calls)


@pytest.mark.parametrize(
    "text",
    ["", "a < b \n", '{"city": "Paris"}', '{"name": "h"}', '{"name": "f", "arguments": 1}', F[:-1], f"As in {F}"],
)
def test_other_text_stays_content(text):
    assert parsed(text) == (text, [])


@settings(max_examples=300)
@given(st.lists(st.sampled_from([F, G, "<tool_call>", "</tool_call>", "<|python_tag|>", *"<{ \n;a"]), max_size=6))
def test_what_is_streamed_only_grows_and_starts_the_content(pieces):
    text = "".join(pieces)
    lengths = [plain_length(text[:end]) for end in range(len(text) + 1)]
    assert lengths == sorted(lengths)
    assert parsed(text)[0].startswith(text[: lengths[-1]])


@pytest.mark.parametrize(
    ("template", "call", "separator"),
    [("<tool_call>", '<tool_call>\n{"name": "g", "arguments": {}}\n</tool_call>', "\n"), ("", G, "; ")],
)
def test_the_grammar_allows_the_templates_own_format(template, call, separator):
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    tokenizer.add_tokens(["<tool_call>", "</tool_call>"])  # single tokens, as in Qwen
    grammars = Grammars(tokenizer, len(tokenizer), {tokenizer.eos_token_id})

    def allows(text, several):
        lark = grammar({"f": {}, "g": {"additionalProperties": False}}, several, template, tokenizer.get_added_vocab())
        state = grammars.matcher(SamplingParams(structured_outputs={"grammar": lark})).state
        return state.consume_tokens(tokenizer.encode(text)) and state.is_accepting()

    assert allows(call, several=False)
    assert allows(call + separator + call, several=True)
    assert not allows(call + separator + call, several=False)
    assert not allows(call.replace("{}", '{"a": 1}'), several=True)
    assert parsed(call + separator + call) == ("", [CALL_G] * 2)
