"""Turn what is to be encoded into token ids. A text past the limit is refused, unless its caller asks for the cut."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from reprlib import repr as brief
from typing import TYPE_CHECKING

from autodeploy.core.abandon import stop_if_abandoned
from autodeploy.core.encoder_input import Tokens
from autodeploy.engine.encoding.facts import EncoderFacts
from autodeploy.errors import RequestError
from autodeploy.text.length import Side, leading_part, too_long
from autodeploy.text.prompts import Prompt, check_ids, check_text, need_tokenizer, numbered, token_ids

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_GROUP_CHARACTERS = 64 << 10  # for one call of the tokenizer, which spreads its texts over the cores
_REMEDY = "Please reduce the length of the input prompt, or ask for it to be cut with truncate_prompt_tokens."


@dataclass(frozen=True)
class Options:
    """How a caller wants texts tokenized. The names are those of the requests' fields."""

    truncate_prompt_tokens: int | None = None  # -1 is the model's limit
    truncation_side: Side | None = None  # None is the tokenizer's
    max_tokens_per_query: int | None = None
    max_tokens_per_doc: int | None = None
    add_special_tokens: bool = True


@dataclass
class _Item:
    """One sequence to be: a text, or a query and a document."""

    index: int  # of its prompt, for messages
    texts: list[str]
    caps: list[int | None]  # the most tokens of each text
    is_shortened: bool = False


class Texts:
    """Any thread may use it. So it does its own truncation, which a tokenizer keeps as shared state."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase | None", facts: EncoderFacts) -> None:
        self._given_tokenizer = tokenizer
        self._facts = facts

    def for_encoding(self, prompts: list[Prompt], options: Options) -> list[Tokens]:
        self._check(options)
        items = [_Item(index, [prompt], [None]) for index, prompt in enumerate(prompts) if isinstance(prompt, str)]
        tokenized = self._tokenize(items, options, len(prompts))
        sequences = []
        for index, prompt in enumerate(prompts):
            if isinstance(prompt, str):
                sequences.append(next(tokenized))
                continue
            stop_if_abandoned()
            with numbered(index, len(prompts)):
                sequences.append(self._from_ids(token_ids(prompt, self._facts.vocab_size).tolist(), options))
        return sequences

    def for_scoring(self, queries: list[str], documents: list[str], options: Options) -> list[Tokens]:
        """A reranker reads each pair as one sequence. An embedding model gets the queries, then the documents."""
        self._check(options)
        if len(queries) not in (1, len(documents)):
            raise RequestError(f"{len(documents)} documents have {len(queries)} queries. Give one, or one for each.")
        query_cap = options.max_tokens_per_query
        document_cap = options.max_tokens_per_doc
        if self._facts.kind == "embed":
            items = [_Item(index, [query], [query_cap]) for index, query in enumerate(queries)]
            items += [_Item(index, [document], [document_cap]) for index, document in enumerate(documents)]
        else:
            items = [
                _Item(index, [queries[index % len(queries)], document], [query_cap, document_cap])
                for index, document in enumerate(documents)
            ]
        return list(self._tokenize(items, options, len(documents)))

    def is_framed(self, ids: Sequence[object]) -> bool:
        """Whether ids start and end with the special tokens that this model's tokenizer puts around every text."""
        before, after = self._frame
        return list(ids[: len(before)]) == before and list(ids[len(ids) - len(after) :]) == after

    @property
    def _tokenizer(self) -> "PreTrainedTokenizerBase":
        return need_tokenizer(self._given_tokenizer, "A text prompt")

    @cached_property
    def _frame(self) -> tuple[list[int], list[int]]:
        if self._given_tokenizer is None:
            return [], []
        encoded = self._tokenizer("a", return_special_tokens_mask=True)
        own = [place for place, added in enumerate(encoded["special_tokens_mask"]) if not added]
        return (encoded["input_ids"][: own[0]], encoded["input_ids"][own[-1] + 1 :]) if own else ([], [])

    def _check(self, options: Options) -> None:
        asked = options.truncate_prompt_tokens
        if asked is None:
            return
        if type(asked) is not int or asked == 0 or asked < -1:
            wanted = "a count of tokens, or -1 for the model's limit"
            raise RequestError(
                f"truncate_prompt_tokens must be {wanted}, not {brief(asked)}.", "truncate_prompt_tokens"
            )
        if asked > self._facts.max_len:
            message = f"truncate_prompt_tokens is {asked}, over the model's limit of {self._facts.max_len}."
            raise RequestError(f"{message} Please request a smaller truncation size.", "truncate_prompt_tokens")

    def _limit(self, options: Options) -> int:
        asked = options.truncate_prompt_tokens
        return self._facts.max_len if asked is None or asked == -1 else asked

    def _side(self, options: Options) -> Side:
        usual: Side = "right" if self._given_tokenizer is None else self._given_tokenizer.truncation_side
        return options.truncation_side or usual

    def _tokenize(self, items: list[_Item], options: Options, prompts: int) -> Iterator[Tokens]:
        group: list[_Item] = []
        characters = 0
        for item in items:
            with numbered(item.index, prompts):
                self._prepare(item, options)
            group.append(item)
            characters += sum(map(len, item.texts))
            if characters >= _GROUP_CHARACTERS or item is items[-1]:
                yield from self._tokenize_group(group, options, prompts)
                group = []
                characters = 0

    def _prepare(self, item: _Item, options: Options) -> None:
        """Apply the model's own prompt and case, and leave out what is far past the limit."""
        item.texts[0] = self._facts.prefix + item.texts[0]
        for place, text in enumerate(item.texts):
            check_text(text)
            part = leading_part(self._tokenizer, text, self._facts.max_len, self._side(options))
            item.is_shortened |= len(part) < len(text)
            item.texts[place] = part.lower() if self._facts.lower_case else part

    def _tokenize_group(self, group: list[_Item], options: Options, prompts: int) -> Iterator[Tokens]:
        stop_if_abandoned()
        columns = [list(column) for column in zip(*(item.texts for item in group), strict=True)]
        encoded = self._tokenizer(
            *columns,
            add_special_tokens=options.add_special_tokens,
            return_special_tokens_mask=True,
            return_attention_mask=False,
            verbose=False,
        )
        types = encoded.get("token_type_ids") if len(columns) == 2 else None
        for row, item in enumerate(group):
            tokens = Tokens(encoded["input_ids"][row], types[row] if types else None)
            with numbered(item.index, prompts):
                if not tokens.ids:
                    raise RequestError("The prompt is empty. Give at least one token.")
                check_ids("The tokenized prompt", [max(tokens.ids)], self._facts.vocab_size)
                if len(tokens.ids) > self._limit(options) or any(item.caps):
                    tokens = self._fit(tokens, self._parts(item, encoded["special_tokens_mask"][row]), item, options)
            yield tokens

    def _parts(self, item: _Item, is_added: list[int]) -> list[list[int]]:
        """The places of each text's tokens in the sequence."""
        places = [place for place, added in enumerate(is_added) if not added]
        if len(item.texts) == 1:
            return [places]
        query_tokens = len(self._tokenizer.encode(item.texts[0], add_special_tokens=False, verbose=False))
        return [places[:query_tokens], places[query_tokens:]]

    def _from_ids(self, ids: list[int], options: Options) -> Tokens:
        if len(ids) <= self._limit(options):
            return Tokens(ids)
        before, after = self._frame if self.is_framed(ids) else ([], [])
        return self._fit(Tokens(ids), [range(len(before), len(ids) - len(after))], _Item(0, [], [None]), options)

    def _fit(self, tokens: Tokens, parts: Sequence[Sequence[int]], item: _Item, options: Options) -> Tokens:
        """Drop tokens of the texts as far as the caller allows, and never the special tokens around them."""
        limit = self._limit(options)
        added = len(tokens.ids) - sum(map(len, parts))
        lengths = [min(len(part), cap or len(part)) for part, cap in zip(parts, item.caps, strict=True)]
        if added + sum(lengths) > limit:
            if options.truncate_prompt_tokens is None:
                raise too_long(limit, added + sum(lengths), _REMEDY, exactly=not item.is_shortened)
            if limit - added < len(parts):
                message = f"truncate_prompt_tokens is {limit}, which leaves no room beside {added} special tokens."
                raise RequestError(f"{message} Raise it.", "truncate_prompt_tokens")
            lengths = _shares(lengths, limit - added)
        ids = list(tokens.ids)
        types = list(tokens.types or ())
        for part, length in reversed(list(zip(parts, lengths, strict=True))):
            dropped = part[length:] if self._side(options) == "right" else part[: len(part) - length]
            if dropped:
                del ids[dropped[0] : dropped[-1] + 1]
                del types[dropped[0] : dropped[-1] + 1]
        return Tokens(ids, types or None)


def _shares(lengths: list[int], room: int) -> list[int]:
    """As transformers' `longest_first`: the longer text of a pair gives way, until both have half."""
    if len(lengths) == 1:
        return [room]
    query, document = lengths
    shorter = min(query, document, room // 2)
    return [shorter, room - shorter] if query <= document else [room - shorter, shorter]


def as_texts(name: str, given: object) -> list[str]:
    """One text or several, as several."""
    texts = [given] if isinstance(given, str) else given
    if not isinstance(texts, list | tuple) or not all(isinstance(text, str) for text in texts):
        raise RequestError(f"{name} must be a string or a list of strings, not {brief(given)}.", name)
    return list(texts)
