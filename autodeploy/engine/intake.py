"""Validate and tokenize what a user asks for, so that nothing invalid reaches the engine."""

import hashlib
import itertools
import math
import random
from array import array
from collections.abc import Sequence as Several
from dataclasses import dataclass, field, replace
from reprlib import repr as brief
from typing import TYPE_CHECKING, Any

from autodeploy.configs.schema import ChatConfig
from autodeploy.core.generation_config import GenerationConfig
from autodeploy.core.outputs import CompletionOutput, Logprobs, RequestOutput
from autodeploy.core.sampling_params import SamplingParams
from autodeploy.engine.request import Completion, Request
from autodeploy.errors import RequestError
from autodeploy.images.prompts import ImageFacts, ImagePrompts
from autodeploy.model.vision.pictures import Picture
from autodeploy.scheduling.capacity import Capacity
from autodeploy.scheduling.sequence import HashKey, Sequence
from autodeploy.text.chat import Chat, ChatFormats, ChatPrompt
from autodeploy.text.conversation.markers import markers_of
from autodeploy.text.detokenizer import Detokenizer
from autodeploy.text.grammar import Grammars, Matcher
from autodeploy.text.length import Cut, leading_part, too_long
from autodeploy.text.prompts import Prompt, check_ids, check_text, need_tokenizer, token_ids
from autodeploy.text.reply.rules import ReplyRules
from autodeploy.text.token_filter import TokenFilter, endings_of

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_SHORTEN = "Please reduce the length of the input prompt"
_RAISE = "or raise max_seq_len."


@dataclass(frozen=True)
class ModelFacts:
    """All that an intake needs to know of a running model."""

    generation_config: dict[str, Any]
    vocab_size: int
    max_seq_len: int
    capacity: Capacity | None  # It is None for a model that only encodes.
    seed: int | None = None  # It seeds the requests that have no seed of their own.
    chat_config: ChatConfig = field(default_factory=ChatConfig)
    images: ImageFacts | str = "it reads only text"  # A string says why it takes none.


class Intake:
    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase | None",
        facts: ModelFacts,
        compiles_grammars: bool = True,
        is_own: bool = False,
    ) -> None:
        """Grammars are compiled where the engine is. If that is another process, see `EngineClient.check_grammar`.

        With `is_own`, requests come from the user's own program, and may name any file or URL as an image.
        """
        self._images = None if isinstance(facts.images, str) else ImagePrompts(facts.images, tokenizer, is_own)
        self.tokenizer = tokenizer
        self.vocab_size = facts.vocab_size
        self.max_seq_len = facts.max_seq_len
        self._facts = facts
        self._compiles_grammars = compiles_grammars
        self._generation = GenerationConfig(facts.generation_config, self.vocab_size)
        self._ends = self._generation.ends
        # A fine-tune may end its turns with a token that only its tokenizer names.
        if (end := getattr(tokenizer, "eos_token_id", -1)) in range(self.vocab_size):
            self._ends = self._ends | {end}
        self._seeds = random.SystemRandom() if facts.seed is None else random.Random(facts.seed)
        self._ids = itertools.count()
        self._chats = ChatFormats(tokenizer, facts.chat_config, self._ends, self._images)
        self.grammars = Grammars(tokenizer if self.generates else None, self.vocab_size, self._ends)

    def prepare(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        special_tokens: bool = True,
        cache_salt: str | None = None,
        cut: Cut | None = None,
        images: Several[object] = (),
    ) -> Request:
        params = _checked(params)
        if images:
            pictures = self._read_images(images, cut)
            if not isinstance(prompt, str):
                expanded = self.images.expand_tokens(token_ids(prompt, self.vocab_size).tolist(), pictures)
                tokens = array("I", expanded)
                return self._request(None, tokens, params, cache_salt, pictures=pictures)
            self.check_length(prompt)
            tokens = token_ids(self.encode(self.images.expand(prompt, pictures), special_tokens), self.vocab_size)
            return self._request(prompt, tokens, params, cache_salt, pictures=pictures)
        if not isinstance(prompt, str):
            if cut is None and isinstance(prompt, list) and len(prompt) > 2 * self.max_seq_len:
                self._check_room(len(prompt), 1)  # Reading millions of ids only to refuse them would hold the GIL.
            return self._request(prompt, self._cut(token_ids(prompt, self.vocab_size), cut, params), params, cache_salt)
        if not prompt:
            raise RequestError("The prompt is empty. Give at least one token.")
        if cut:
            prompt = self._part_to_keep(prompt, cut)
        else:
            self.check_length(prompt)
        tokens = self._cut(token_ids(self.encode(prompt, special_tokens), self.vocab_size), cut, params)
        return self._request(prompt, tokens, params, cache_salt)

    def prepare_chat(
        self,
        chat: Chat,
        params: SamplingParams | None = None,
        cache_salt: str | None = None,
        cut: Cut | None = None,
        max_tokens_must_fit: bool = True,  # If not, it is lowered to what the context has room for.
    ) -> Request:
        params = _checked(params)
        prompt = self.chats.prompt(chat, None if cut else self.check_length)
        if cut:
            prompt = replace(prompt, guarded=self._part_to_keep(prompt.guarded, cut))
        else:
            self.check_length(prompt.text)
        encoded, pictures = self.chat_tokens(prompt, cut)
        tokens = self._cut(token_ids(encoded, self.vocab_size), cut, params)
        if params.max_tokens and not max_tokens_must_fit:
            params = params.unchecked(max_tokens=max(min(params.max_tokens, self.max_seq_len - len(tokens)), 1))
        rules = prompt.format.rules(prompt, params)
        return self._request(prompt.text, tokens, prompt.format.constrain(prompt, params), cache_salt, rules, pictures)

    def chat_tokens(self, prompt: ChatPrompt, cut: Cut | None = None) -> tuple[list[int], list[Picture]]:
        if not prompt.images:
            return prompt.token_ids(), []
        pictures = self._read_images(prompt.images, cut)
        return replace(prompt, guarded=self.images.expand(prompt.guarded, pictures)).token_ids(), pictures

    def matcher(self, params: SamplingParams) -> Matcher | None:
        """It is made where the engine runs, and one that has a grammar may take long."""
        if not params.filters_tokens:
            return self.grammars.matcher(params)
        endings = endings_of(params.bad_words, self.tokenizer, self.vocab_size)
        return TokenFilter(self.vocab_size, params.allowed_token_ids, endings)

    @property
    def images(self) -> ImagePrompts:
        if self._images is None:
            raise RequestError(f"This model takes no images, since {self._facts.images}. Leave them out.")
        return self._images

    def picture_counts(self) -> dict[str, int]:
        """How many pictures requests have had, and how many of them had been processed already."""
        if self._images is None:
            return {"pictures": 0, "reused_pictures": 0}
        return {"pictures": self._images.recent.queries, "reused_pictures": self._images.recent.hits}

    def _read_images(self, images: Several[object], cut: Cut | None) -> list[Picture]:
        if cut:
            message = "A prompt with images cannot be truncated. Leave out truncate_prompt_tokens."
            raise RequestError(message, "truncate_prompt_tokens")
        return self.images.read(images)

    @property
    def chats(self) -> ChatFormats:
        need_tokenizer(self.tokenizer, "A chat")
        return self._chats

    @property
    def generates(self) -> bool:
        return self._facts.capacity is not None

    def encode(self, text: str, special_tokens: bool) -> list[int]:
        check_text(text)
        tokenizer = need_tokenizer(self.tokenizer, "A text prompt")
        return tokenizer.encode(text, add_special_tokens=special_tokens, verbose=False)

    def decode(self, tokens: list[int]) -> str:
        check_ids("tokens", tokens, self.vocab_size)
        return need_tokenizer(self.tokenizer, "Decoding").decode(tokens, clean_up_tokenization_spaces=False)

    def check_length(self, text: str) -> None:
        """Refuse a text that is far past the context, without tokenizing all of it."""
        check_text(text)
        if len(leading_part(need_tokenizer(self.tokenizer, "A text prompt"), text, self.max_seq_len)) < len(text):
            cause = f"The prompt's {len(text)} characters exceed max_seq_len."
            raise too_long(self.max_seq_len, self.max_seq_len + 1, f"{cause} {_SHORTEN}, {_RAISE}", exactly=False)

    def _part_to_keep(self, text: str, cut: Cut) -> str:
        """It has at least the tokens that the cut leaves, and spares tokenizing the rest."""
        check_text(text)
        return leading_part(need_tokenizer(self.tokenizer, "A text prompt"), text, self.max_seq_len, cut.side)

    def _cut(self, tokens: "array[int]", cut: Cut | None, params: SamplingParams) -> "array[int]":
        if cut is None:
            return tokens
        count = max(self.max_seq_len - (params.max_tokens or 1), 1) if cut.tokens == -1 else cut.tokens
        if not 0 < count <= self.max_seq_len:
            message = f"truncate_prompt_tokens must be -1, or from 1 to max_seq_len, {self.max_seq_len}."
            raise RequestError(message, "truncate_prompt_tokens")
        return tokens[-count:] if cut.side == "left" else tokens[:count]

    def _request(
        self,
        prompt: Prompt | None,
        tokens: "array[int]",
        asked: SamplingParams,
        cache_salt: str | None,
        rules: ReplyRules | None = None,
        pictures: Several[Picture] = (),
    ) -> Request:
        if self._facts.capacity is None:
            raise RequestError("This model does not generate text. Use it to embed, classify or rerank.")
        self._check(len(tokens), asked)
        params = self._generation.filled(asked, len(tokens))
        if params.seed is None:
            params = params.unchecked(seed=self._seeds.getrandbits(63))
        named_stops = frozenset(params.stop_token_ids)
        stops = named_stops if params.ignore_eos else named_stops | self._ends
        number = next(self._ids)
        # The siblings are copies of this one, so they share all that is large.
        first = Sequence(
            id=number,
            tokens=tokens,
            params=self._generation.for_sampler(params, stops),
            max_len=min(len(tokens) + (params.max_tokens or self.max_seq_len), self.max_seq_len),
            stop_tokens=stops,
            prompt_top=params.prompt_logprobs,
            group=number if params.n > 1 else None,
            hash_keys=_salt_keys(cache_salt),
        )
        _check_allowed(first.params)
        if pictures:
            first = self.images.attach(first, pictures)
        self._facts.capacity.check(first)
        completions = [self._completion(first, index, params, named_stops, rules) for index in range(params.n)]
        scores: list[Logprobs | None] | None = None if params.prompt_logprobs is None else [None]
        outputs = [completion.output for completion in completions]
        text = prompt if isinstance(prompt, str) else None
        return Request(RequestOutput(str(number), text, _listed(tokens, prompt), scores, outputs), completions)

    def _check(self, prompt_len: int, params: SamplingParams) -> None:
        check_ids("stop_token_ids", params.stop_token_ids, self.vocab_size)
        check_ids("logit_bias", params.logit_bias or (), self.vocab_size)
        check_ids("allowed_token_ids", params.allowed_token_ids or (), self.vocab_size)
        check_ids("logprob_token_ids", params.logprob_token_ids, self.vocab_size)
        if params.filters_tokens and params.structured_outputs:
            name = "bad_words" if params.bad_words else "allowed_token_ids"
            message = f"{name} cannot be set with a structured output, a forced call or a strict tool. Leave one out."
            raise RequestError(message, name)
        if params.bad_words:
            need_tokenizer(self.tokenizer, "bad_words")
        if params.stop:
            need_tokenizer(self.tokenizer, "A stop string")
        self._check_room(prompt_len, params.max_tokens or params.min_tokens or 1)

    def _check_room(self, prompt: int, wanted: int) -> None:
        if prompt + wanted > self.max_seq_len:
            cause = f"The prompt's {prompt} tokens and {wanted} new ones exceed max_seq_len, {self.max_seq_len}."
            raise too_long(self.max_seq_len, prompt + wanted, f"{cause} {_SHORTEN}, lower max_tokens, {_RAISE}")

    def _completion(
        self, first: Sequence, index: int, params: SamplingParams, named_stops: frozenset[int], rules: ReplyRules | None
    ) -> Completion:
        seeded = first.params.unchecked(seed=_seed(params.seed or 0, index))
        sequence = replace(first, id=next(self._ids), params=seeded, prompt_top=None if index else first.prompt_top)
        output = CompletionOutput(index, logprobs=None if params.logprobs is None else [])
        markers = markers_of(self.tokenizer).texts if rules else None
        detokenizer = None if self.tokenizer is None else Detokenizer(self.tokenizer, first.tokens, params, markers)
        matcher = self.matcher(params) if self._compiles_grammars else None
        forced_end = self._generation.forced_end(params)
        return Completion(sequence, output, detokenizer, named_stops, matcher, rules=rules, forced_end=forced_end)


def _checked(params: SamplingParams | None) -> SamplingParams:
    if params is not None and not isinstance(params, SamplingParams):
        raise RequestError(f"params must be SamplingParams, not {brief(params)}.")
    return SamplingParams() if params is None else params


def _check_allowed(params: SamplingParams) -> None:
    """`params` are the sampler's, whose stop tokens are those that the output may not start with."""
    if not params.allowed_token_ids:
        return
    suppressed = {token for token, bias in (params.logit_bias or {}).items() if bias == -math.inf}
    if not set(params.allowed_token_ids) - suppressed - set(params.stop_token_ids):
        message = "min_tokens or the model's generation settings ban all of allowed_token_ids. Allow more tokens."
        raise RequestError(message, "allowed_token_ids")


def _listed(tokens: "array[int]", prompt: Prompt | None) -> list[int]:
    """The caller's own ints where they will do, since making those of a long prompt anew takes a millisecond."""
    if isinstance(prompt, list) and len(prompt) == len(tokens) and type(prompt[0]) is type(prompt[-1]) is int:
        return prompt.copy()
    return tokens.tolist()


def _salt_keys(cache_salt: str | None) -> tuple[HashKey, ...]:
    """Requests share cached blocks only if their salts are equal, so that a hit tells one caller nothing of another."""
    if cache_salt is None:
        return ()
    if not isinstance(cache_salt, str) or not cache_salt:
        raise RequestError(f"cache_salt must be a string that is not empty, not {brief(cache_salt)}.", "cache_salt")
    return (HashKey(0, b"salt " + cache_salt.encode(errors="surrogatepass")),)


def _seed(given: int, index: int) -> int:
    """63 bits. Hashed, so that seed 7's second sequence is not seed 8's first."""
    return int.from_bytes(hashlib.blake2b(f"{given:x} {index}".encode(), digest_size=8).digest()) >> 1
