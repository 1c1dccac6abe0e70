"""How one request is sampled and when it ends. Python, the command line and HTTP all take their fields from here."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, ConfigDict, Field, PlainValidator
from pydantic.dataclasses import dataclass

from autodeploy.core.checked import (
    Boolean,
    Checked,
    Integer,
    Number,
    Text,
    as_tuple,
    id_from_key,
    must_be,
    one_or_more,
    schema_as_text,
)
from autodeploy.errors import RequestError

_INSIDE = "structured_outputs."
Schema = Annotated[
    str | Mapping[str, Any],
    PlainValidator(schema_as_text),
    must_be("a JSON schema, as a dict or as text", inside=_INSIDE),
]
Rule = Annotated[Text, must_be("a string of valid Unicode", inside=_INSIDE)]
Choices = Annotated[
    Sequence[Annotated[Text, must_be("a string of valid Unicode", "Each of {}", _INSIDE)]],
    Field(min_length=1),
    BeforeValidator(as_tuple),
    must_be("a non-empty list of strings", inside=_INSIDE),
]


@dataclass(frozen=True, kw_only=True, config=ConfigDict(extra="forbid"))
class StructuredOutputsParams(metaclass=Checked):
    """What the output must be. Exactly one field is set."""

    json: Schema | None = None  # kept as text
    json_object: Annotated[Boolean, must_be("True or False", inside=_INSIDE)] | None = None  # any JSON object
    regex: Rule | None = None
    choice: Choices | None = None  # kept as a tuple
    grammar: Rule | None = None  # Lark or GBNF

    def __post_init__(self) -> None:
        if self.json_object is False:
            object.__setattr__(self, "json_object", None)
        names = self.__dataclass_fields__
        given = [name for name in names if getattr(self, name) is not None]
        if len(given) != 1:
            message = f"structured_outputs must be given exactly one of {', '.join(names)}, not {given}."
            raise RequestError(message, "structured_outputs")


Positive = Annotated[Integer, Field(ge=1), must_be("an integer of at least 1")]
Count = Annotated[Integer, Field(ge=0), must_be("an integer of at least 0")]
TopK = Annotated[Integer, Field(ge=-1), must_be("an integer of at least -1")]
Seed = Annotated[Integer, must_be("an integer")]
Temperature = Annotated[Number, Field(ge=0), must_be("a finite number of at least 0")]
Probability = Annotated[Number, Field(ge=0, le=1), must_be("a number from 0 to 1")]
Factor = Annotated[Number, Field(gt=0), must_be("a finite number above 0")]
Penalty = Annotated[Number, Field(ge=-2, le=2), must_be("a number from -2 to 2")]
Flag = Annotated[Boolean, must_be("True or False")]
Stop = Annotated[Text, Field(min_length=1), must_be("a non-empty string or a list of them")]
Stops = Annotated[Sequence[Stop], BeforeValidator(one_or_more), must_be("a non-empty string or a list of them")]
TokenId = Annotated[Integer, Field(ge=0), must_be("an integer of at least 0", "Each id in {}")]
TokenIds = Annotated[Sequence[TokenId], BeforeValidator(as_tuple), must_be("a list of token ids")]
SomeTokenIds = Annotated[
    Sequence[TokenId], Field(min_length=1), BeforeValidator(as_tuple), must_be("a non-empty list of token ids")
]
Bias = Annotated[Number, Field(ge=-100, le=100), must_be("a number from -100 to 100", "Each value in {}")]
Biases = Annotated[
    Mapping[Annotated[TokenId, BeforeValidator(id_from_key)], Bias], must_be("a mapping from token id to bias")
]
Structure = Annotated[
    StructuredOutputsParams,
    must_be("StructuredOutputsParams or a dict with one of json, json_object, regex, choice, grammar"),
]


# vLLM's fields that we lack, each with what to do instead.
_REMEDIES = {
    "best_of": "Ask for n outputs with logprobs, and choose by cumulative_logprob.",
    "guided_decoding": "Give structured_outputs, as a StructuredOutputsParams.",
    "logits_processors": "Use logit_bias or structured_outputs.",
    "include_stop_str_in_output": "The stop string is in the output's stop_reason: add it to the text.",
    "truncate_prompt_tokens": "Give the prompt as token ids, cut as you want.",
    "prompt_logprob_token_ids": "Raise prompt_logprobs until it holds those tokens.",
    "output_kind": "A stream always gives the whole output so far.",
    "detokenize": "Leave it out, or set skip_tokenizer_init.",
    "skip_reading_prefix_cache": "Give the prompt a cache_salt of its own.",
}


@dataclass(unsafe_hash=True, kw_only=True)
class SamplingParams(metaclass=Checked):
    """None means unset: the value in the model's generation_config.json, else the neutral one.

    A field with a description is also a flag of `autodeploy generate`.
    """

    max_tokens: Positive | None = Field(default=None, description="Stop after this many new tokens.")
    min_tokens: Count | None = Field(default=None, description="Do not stop before this many new tokens.")
    temperature: Temperature | None = Field(default=None, description="0 is greedy.")
    top_p: Probability | None = Field(default=None, description="Sample from the likeliest tokens that sum to this.")
    top_k: TopK | None = Field(default=None, description="Sample from this many likeliest tokens; 0 is all.")
    min_p: Probability | None = Field(default=None, description="Drop tokens below this fraction of the likeliest.")
    seed: Seed | None = Field(default=None, description="Makes sampling repeatable.")
    n: Positive = 1
    stop: Stops = Field(default=(), description="Stop before this text.")
    stop_token_ids: TokenIds = ()
    ignore_eos: Flag = Field(default=False, description="Run on past end-of-sequence.")
    logprobs: Count | None = None  # how many of the likeliest tokens to report beside the actual one
    logprob_token_ids: TokenIds = ()  # the tokens to report, in place of the likeliest
    prompt_logprobs: Count | None = None
    repetition_penalty: Factor | None = Field(default=None, description="Above 1 discourages tokens already seen.")
    presence_penalty: Penalty | None = Field(default=None, description="Lowers the logit of each token in the output.")
    frequency_penalty: Penalty | None = Field(default=None, description="The same, once for each time that it occurs.")
    logit_bias: Biases | None = None
    allowed_token_ids: SomeTokenIds | None = None
    bad_words: Stops = ()
    skip_special_tokens: Flag = True
    structured_outputs: Structure | None = None  # or a dict of its fields

    def __post_init__(self) -> None:
        if self.min_tokens and self.max_tokens and self.min_tokens > self.max_tokens:
            message = f"min_tokens must be at most max_tokens ({self.max_tokens}), not {self.min_tokens}."
            raise RequestError(message, "min_tokens")
        if self.min_tokens and self.structured_outputs:
            message = "min_tokens cannot be set with structured_outputs, which decides where the output ends."
            raise RequestError(message, "min_tokens")

    @property
    def filters_tokens(self) -> bool:
        return bool(self.allowed_token_ids or self.bad_words)

    @staticmethod
    def remedy_for(unknown_field: str) -> str | None:
        return _REMEDIES.get(unknown_field)

    def __setattr__(self, name: str, value: Any) -> None:
        """A field may be changed, as in vLLM, and is checked as when it is first given."""
        vars(self).update(vars(replace(self, **{name: value})))

    def unchecked(self, **changes: Any) -> Self:
        """A copy with `changes`, for the engine. Nothing is validated, and the other fields are shared, not copied."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), **changes)
        return copy

    def with_defaults(self, generation_config: Mapping[str, Any]) -> Self:
        """A copy with every unset field filled in. Only max_tokens, if the file has none either, stays unset."""
        if generation_config.get("do_sample") is False:
            generation_config = {**generation_config, "temperature": 0.0}
        if self.structured_outputs:
            generation_config = {**generation_config, "min_new_tokens": 0}
        filled = {}
        for name, (key, neutral) in _FROM_GENERATION_CONFIG.items():
            if getattr(self, name) is None:
                value = generation_config.get(key)
                filled[name] = neutral if value is None else _checked_default(name, key, value)
        # A length that the file suggests gives way to one that the request asks for.
        if filled.get("max_tokens") and self.min_tokens:
            filled["max_tokens"] = max(filled["max_tokens"], self.min_tokens)
        if filled.get("min_tokens") and (limit := filled.get("max_tokens", self.max_tokens)):
            filled["min_tokens"] = min(filled["min_tokens"], limit)
        if self.logprob_token_ids:
            filled["logprobs"] = 0
        return self.unchecked(**filled)


def _checked_default(name: str, key: str, value: Any) -> Any:
    try:
        return getattr(SamplingParams(**{name: value}), name)
    except RequestError as error:
        fault = str(error).replace(name, key, 1)
        raise RequestError(f"In generation_config.json, {fault} Set {name} in the request.", name) from None


# field: (its key in generation_config.json, its neutral value)
_FROM_GENERATION_CONFIG: dict[str, tuple[str, Any]] = {
    "max_tokens": ("max_new_tokens", None),
    "min_tokens": ("min_new_tokens", 0),
    "temperature": ("temperature", 1.0),
    "top_p": ("top_p", 1.0),
    "top_k": ("top_k", 0),
    "min_p": ("min_p", 0.0),
    "repetition_penalty": ("repetition_penalty", 1.0),
    "presence_penalty": ("presence_penalty", 0.0),
    "frequency_penalty": ("frequency_penalty", 0.0),
}
DEFAULT_KEYS = [key for key, _ in _FROM_GENERATION_CONFIG.values()]
