"""Read and check request bodies."""

from collections.abc import Sequence
from reprlib import repr as brief
from typing import Annotated, Any, Self

from fastapi import Request
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    PrivateAttr,
    ValidationError,
    model_validator,
)

from autodeploy.core.sampling_params import SamplingParams
from autodeploy.server import limits
from autodeploy.server.errors import ApiError
from autodeploy.server.exchange import current_exchange
from autodeploy.server.parsing import parse, read_bytes
from autodeploy.server.pictures import has_pictures
from autodeploy.server.service import Service, service_of
from autodeploy.text.chat import loosened
from autodeploy.text.length import Cut, Side

# Bookkeeping and hints for OpenAI's service or vLLM's log, which have no effect on an answer.
_LABELS = {"user", "metadata", "store", "service_tier", "safety_identifier", "prediction", "request_id"}
_LABELS |= {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "verbosity"}
# Unsupported, but clients send them with OpenAI's or vLLM's default, which asks for nothing.
_OFF = {
    "best_of": 1,
    "suffix": "",
    "echo": False,
    "modalities": ["text"],
    "use_beam_search": False,
    "length_penalty": 1,
    "functions": [],
    "function_call": "none",
    "priority": 0,
    "spaces_between_special_tokens": True,
    "return_token_offsets": False,
    "return_assistant_tokens_mask": False,
}
_MOST_FIELDS = 1000
_PARAM_CHARACTERS = 200  # an unknown key may be megabytes long


def _shallow(value: dict[str, Any]) -> dict[str, Any]:
    level: list[Any] = [value]
    for _ in range(limits.DEPTH):
        children = (child for each in level for child in (each.values() if isinstance(each, dict) else each))
        if not (level := [child for child in children if isinstance(child, dict | list)]):
            return value
    raise ValueError(f"it is nested more than {limits.DEPTH} deep")


Json = Annotated[dict[str, Any], AfterValidator(_shallow)]
LogprobCount = Annotated[int, Field(ge=-1)]  # `Choices.logprob_count` has its limit, which is a setting.


class Strict(BaseModel):
    """null is the default, and an unknown field is an error."""

    model_config = ConfigDict(strict=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _without_idle_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        kept = {key: value for key, value in given.items() if value not in (None, _OFF.get(key)) and key not in _LABELS}
        if len(kept) > _MOST_FIELDS and cls.model_config["extra"] == "forbid":
            # pydantic would describe every one of them.
            raise ValueError(f"it has {len(kept)} fields, most of which are not supported")
        return kept


class Body(Strict):
    model: str | None = None

    @classmethod
    async def read(cls, request: Request) -> Self:
        body = await parse(await read_bytes(request), cls._from_json)
        service = service_of(request)
        service.check_model(body.model_to_check(service))
        return body

    def model_to_check(self, service: Service) -> str | None:
        return self.model

    @classmethod
    def _from_json(cls, given: Any) -> Self:
        current_exchange().has_pictures = has_pictures(given)
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise _explain(error) from None


class StreamOptions(Strict):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False  # OpenAI's padding of chunks, which carries nothing for a client

    @model_validator(mode="after")
    def _only_with_usage(self) -> Self:
        self.continuous_usage_stats &= self.include_usage
        return self


class JsonSchema(Strict):
    name: str = ""
    description: str = ""
    rules: Json = Field(default={"type": "object"}, alias="schema")
    strict: bool = False  # With it, a keyword that cannot be enforced is an error. Without, it is logged.

    def enforced(self) -> dict[str, Any]:
        return self.rules if self.strict else loosened(self.rules, "A response format that is not strict")


class ResponseFormat(Strict):
    type: Annotated[str, Field(pattern="^(text|json_object|json_schema)$")]
    json_schema: JsonSchema | None = None


class Generation(Body):
    """What chats and completions share. They also take every field of SamplingParams."""

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat(type="text")
    include_stop_str_in_output: bool = False
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool | None = None  # Unset, the server's setting holds.
    cache_salt: str | None = None
    truncate_prompt_tokens: int | None = Field(default=None, ge=-1)
    truncation_side: Side = "left"

    # vLLM's earlier names for the keys of structured_outputs.
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: Annotated[list[str], Field(fail_fast=True)] | None = None
    guided_grammar: str | None = None

    # These fields of SamplingParams have a limit of the server's, or an endpoint reads them in its own way.
    max_tokens: int | None = None
    n: int = Field(default=1, ge=1, le=limits.N)
    prompt_logprobs: LogprobCount | None = None
    structured_outputs: Json | None = None

    _sampling: dict[str, Any] = PrivateAttr()

    @model_validator(mode="wrap")
    @classmethod
    def _set_sampling_aside(cls, given: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        """The other sampling fields wait for `params`, where SamplingParams checks them."""
        if not isinstance(given, dict):
            return validate(given)
        names = SamplingParams.__dataclass_fields__.keys() - cls.model_fields.keys()
        body = validate({key: value for key, value in given.items() if key not in names})
        body._sampling = {name: given[name] for name in names if name in given}
        return body

    def params(self, prompts: int = 1, **own: Any) -> SamplingParams:
        """`own` has the fields that an endpoint spells in its own way."""
        self._check_listed_ids(prompts * self.n)
        given = {name: value for name, value in self if name in SamplingParams.__dataclass_fields__}
        params = SamplingParams(**{**self._sampling, **given, "structured_outputs": self.structure(), **own})
        _check_strings("stop", params.stop)
        _check_strings("bad_words", params.bad_words)
        if params.logprob_token_ids and params.logprobs is None:
            raise ApiError(400, "logprob_token_ids needs logprobs to be set.", "logprob_token_ids")
        if len(params.logprob_token_ids) > limits.LOGPROB_IDS:
            raise ApiError(400, f"logprob_token_ids must hold at most {limits.LOGPROB_IDS} ids.", "logprob_token_ids")
        return params

    def cut(self) -> Cut | None:
        return None if self.truncate_prompt_tokens is None else Cut(self.truncate_prompt_tokens, self.truncation_side)

    def _check_listed_ids(self, sequences: int) -> None:
        for name in ("logit_bias", "stop_token_ids", "allowed_token_ids"):
            ids = self._sampling.get(name)
            if isinstance(ids, dict | list) and len(ids) * sequences > limits.LISTED_IDS:
                message = f"{name} has {len(ids)} ids for each of {sequences} sequences, and the limit is"
                raise ApiError(400, f"{message} {limits.LISTED_IDS} in all. Give fewer, or split the request.", name)

    def structure(self) -> dict[str, Any] | None:
        kind = self.response_format.type
        schema = self.response_format.json_schema
        if (kind == "json_schema") != bool(schema):
            raise ApiError(
                400, "response_format's type json_schema and its json_schema go together.", "response_format"
            )
        guided = {name: value for name, value in self if name.startswith("guided_") and value is not None}
        given = {name: {name.removeprefix("guided_"): value} for name, value in guided.items()}
        if self.structured_outputs is not None:
            given["structured_outputs"] = self.structured_outputs
        if kind != "text":
            given["response_format"] = {"json": schema.enforced()} if schema else {"json_object": True}
        if len(given) > 1:
            *_, other, last = given
            raise ApiError(400, f"Give {last} or {other}, not both.", last)
        return next(iter(given.values()), None)


def _check_strings(name: str, strings: Sequence[str]) -> None:
    if len(strings) > limits.STOP_STRINGS or any(len(each) > limits.STOP_CHARACTERS for each in strings):
        wanted = f"at most {limits.STOP_STRINGS} strings of at most {limits.STOP_CHARACTERS} characters"
        raise ApiError(400, f"{name} must be {wanted}.", name)


def _explain(invalid: ValidationError) -> ApiError:
    error = invalid.errors(include_url=False)[0]
    param = ".".join(map(str, error["loc"]))[:_PARAM_CHARACTERS]
    if error["type"] == "extra_forbidden":
        return ApiError(400, f"{param} is not supported. Leave it out.", param, "unsupported_parameter")
    cause = "Input should be an object" if error["type"] == "model_type" else error["msg"].removeprefix("Value error, ")
    if error["type"] == "literal_error":
        cause += f", not {brief(error['input'])}"
    return ApiError(400, f"{param or 'The body'} is invalid: {cause}.", param or None)
