"""Every setting, with its type, default and meaning. docs/settings.md is generated from this file."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any, Literal, Self, get_args, get_origin

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    PrivateAttr,
    TypeAdapter,
    model_validator,
)

from autodeploy.configs.aliases import VALUE_ALIASES


def _refuse_bool(value: Any) -> Any:
    # pydantic would read true as 1.
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


def _spelt(case: Callable[[str], str], setting: str = "") -> BeforeValidator:
    """Accepts a choice in any letter case, torch.float16 for float16, and vLLM's names for the choices of `setting`."""

    def respell(value: Any) -> Any:
        if value is None:
            return None
        choice = case(str(value).removeprefix("torch."))
        return VALUE_ALIASES.get(setting, {}).get(choice, choice)

    return BeforeValidator(respell)


def _path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _check_device(name: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9][0-9]*))?", name):
        raise ValueError("Input should be 'auto', 'cpu', 'cuda' or 'cuda:N'")
    return name


def _read_switch(options: dict[str, Any]) -> dict[str, Any]:
    """A quoted "false" must be off for everything that reads a transform's `enabled`, not only for the pipeline."""
    with suppress(KeyError, ValueError):  # the pipeline reports a value that is no boolean
        return options | {"enabled": TypeAdapter(bool).validate_python(options["enabled"])}
    return options


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Name = Annotated[str, Field(min_length=1)]
Location = Annotated[Name, BeforeValidator(_path_as_text)]
Names = Annotated[list[Name], BeforeValidator(_listed)]
Count = Annotated[int, Field(gt=0), BeforeValidator(_refuse_bool)]
Counts = Annotated[list[Count], Field(min_length=1)]
Fraction = Annotated[float, Field(gt=0, le=1), BeforeValidator(_refuse_bool)]


class Section(BaseModel):
    """Frozen settings. An unknown key is an error, but a quoted number is read as the number."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    @classmethod
    def sections(cls) -> dict[str, type["Section"]]:
        """The fields that hold settings of their own."""
        return {
            name: kind
            for name, field in cls.model_fields.items()
            for kind in (field.annotation, *get_args(field.annotation))
            if kind in Section.__subclasses__()
        }

    @classmethod
    def groups(cls) -> set[str]:
        """The fields that hold a mapping, and cannot be null."""
        kinds = {name: field.annotation for name, field in cls.model_fields.items()}
        return {name for name, kind in kinds.items() if get_origin(kind) is dict or kind in Section.__subclasses__()}

    @classmethod
    def dotted_keys(cls) -> list[str]:
        nested = [f"{name}.{key}" for name, section in cls.sections().items() for key in section.dotted_keys()]
        return [*cls.model_fields, *nested]


class BlockReuseConfig(Section):
    snapshot_interval: Count | None = Field(
        default=256, description="Tokens between the snapshots of a model's recurrent state. null takes none."
    )
    enable_branch_snapshot: bool = Field(
        default=False, description="Also take a snapshot where a prompt parts from an earlier one."
    )


class KvCacheConfig(Section):
    layout: Annotated[Literal["paged", "contiguous"], _spelt(str.lower)] = Field(
        default="paged",
        description="paged hands out blocks as a request grows. contiguous gives each request one slab, "
        "runs as many requests as slabs fit, and reuses no blocks.",
    )
    dtype: Annotated[Literal["auto", "fp8"], _spelt(str.lower, "kv_cache_config.dtype")] = Field(
        default="auto", description="The type of cached keys and values. auto is the model's; fp8 holds twice as many."
    )
    tokens_per_block: Count = Field(default=32, description="Tokens in one block of a paged cache.")
    free_gpu_memory_fraction: Fraction = Field(
        default=0.9, description="The cache's part of the GPU memory that is free once the model is loaded."
    )
    max_tokens: Count | None = Field(
        default=None, description="A cap on cached tokens. null is no cap on a GPU, and a modest one on a CPU."
    )
    max_attention_window: Counts | None = Field(
        default=None,
        description="Each layer's attention window, the list repeating over the layers. null keeps the model's.",
    )
    avg_seq_len: Count | None = Field(
        default=None,
        description="The usual length of a request, by which pools share the memory. null is max_seq_len.",
    )
    host_cache_size: Annotated[ByteSize, Field(ge=0), BeforeValidator(_refuse_bool)] = Field(
        default=ByteSize(0),
        description="Host memory for blocks that the device evicts, over all ranks: bytes, or a size such as 32GiB.",
    )
    enable_block_reuse: bool = Field(
        default=True, description="Keep computed blocks for later requests that start with the same tokens."
    )
    block_reuse_config: BlockReuseConfig = Field(
        default=BlockReuseConfig(), description="Block reuse for models with a recurrent state."
    )


class SchedulerConfig(Section):
    context_chunking_policy: Annotated[
        Literal["FIRST_COME_FIRST_SERVED", "EQUAL_PROGRESS", "FORCE_CHUNK"] | None, _spelt(str.upper)
    ] = Field(
        default=None,
        description="How prompts share a step's tokens: the oldest takes all it can, or all advance together. "
        "FORCE_CHUNK is like the first, with chunks that end on whole blocks. null is FIRST_COME_FIRST_SERVED.",
    )


class CudaGraphConfig(Section):
    batch_sizes: Counts | None = Field(
        default=None, description="Batch sizes to capture for decode steps. null chooses them."
    )
    max_batch_size: Annotated[int, Field(ge=0), BeforeValidator(_refuse_bool)] = Field(
        default=0, description="The largest batch size to capture, where they are chosen. 0 is any that can run."
    )
    num_tokens: Counts | None = Field(
        default=None, description="Token counts to capture for prefill and mixed steps. null chooses them."
    )
    seq_lens: Counts | None = Field(
        default=None, description="Longest sequence lengths to capture for encoding. null chooses them."
    )
    enable_padding: bool = Field(
        default=True, description="Pad a step up to the next captured size, so that it too runs as a graph."
    )

    @model_validator(mode="after")
    def _sizes_agree(self) -> Self:
        if self.batch_sizes and 0 < self.max_batch_size < max(self.batch_sizes):
            raise ValueError("should have no batch_sizes above its max_batch_size")
        return self

    def largest_batch(self, possible: int) -> int:
        return min(self.max_batch_size or possible, possible)


_METHODS = {
    "ngram": "suffix",
    "ngram_gpu": "suffix",
    "sa": "suffix",
    "draft_target": "draft_model",
    "dflash2": "dflash",
}


def _method_name(name: str) -> str:
    """vLLM names MTP after each model that has it, as in deepseek_mtp."""
    name = name.lower()
    return "mtp" if name.endswith("_mtp") else _METHODS.get(name, name)


class SpeculativeConfig(Section):
    method: Annotated[
        Literal["suffix", "draft_model", "mtp", "eagle3", "dflash", "dspark"] | None, _spelt(_method_name)
    ] = Field(default=None, description="How drafts are made; ngram means suffix. null reads it from `model`.")
    model: Annotated[Name, BeforeValidator(_path_as_text)] | None = Field(
        default=None, description="The drafter's hub id or folder. suffix and mtp need none."
    )
    num_speculative_tokens: Count | None = Field(
        default=None, description="The most drafts for a sequence in one step. null chooses by the method."
    )
    adaptive: bool = Field(
        default=True, description="Take fewer drafts, or none, while that is faster. When off, always take the most."
    )
    synthetic_acceptance_rates: Annotated[list[Annotated[float, Field(ge=0, le=1)]], Field(min_length=1)] | None = (
        Field(
            default=None,
            description="For benchmarks: the share of steps that accept the first draft, the first two, and so on, "
            "whatever they are. The output is then not the model's.",
        )
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.model in ("ngram", "[ngram]"):  # vLLM reads these as the method.
            raise ValueError("should have ngram as its method, and no model")
        needs_model = self.method not in ("suffix", "mtp")
        if needs_model and not self.model:
            raise ValueError("should have a drafter as its model, or a method that needs none: suffix or mtp")
        if self.model and not needs_model:
            raise ValueError(f"the method {self.method} takes no model. Leave one of the two out")
        rates = self.synthetic_acceptance_rates
        if rates and (rates != sorted(rates, reverse=True) or self.num_speculative_tokens not in (None, len(rates))):
            raise ValueError("synthetic_acceptance_rates needs one rate for each draft, none above the one before")
        return self


class ChatConfig(Section):
    parse_reasoning: bool = Field(
        default=True, description="Give a model's thinking apart from its answer. false leaves it in the content."
    )
    allow_control_tokens: bool = Field(
        default=False, description="Let the text of user and tool messages spell special tokens. That can forge a turn."
    )
    default_chat_template_kwargs: dict[str, Any] = Field(
        default={}, description="Variables for the chat template, such as enable_thinking. A request's own win."
    )


class MultimodalConfig(Section):
    max_images: Annotated[int, Field(ge=0), BeforeValidator(_refuse_bool)] = Field(
        default=8, description="The most images in one request. 0 loads no vision tower."
    )
    max_pixels: Count | None = Field(
        default=None, description="An image with more pixels is refused before it is decoded. null is 80 million."
    )
    max_images_per_step: Count = Field(
        default=4, description="The most images that begin in one step, which bounds how long the tower stalls others."
    )
    allowed_media_domains: Names = Field(
        default=[], description="The hosts that a server fetches images from. With none, it takes only data: URLs."
    )


def _check_root_path(path: str) -> str:
    if not path.startswith("/") or path.strip("/").partition("/")[0] in ("v1", "v2"):
        raise ValueError("Input should start with a slash, as /llm does, and not with /v1 or /v2")
    return path


class ServerConfig(Section):
    host: str = Field(default="127.0.0.1", description="The address to listen on; 0.0.0.0 is all of them.")
    port: Annotated[int, Field(ge=0, le=65535), BeforeValidator(_refuse_bool)] = Field(
        default=8000, description="The port to listen on; 0 takes any free one."
    )
    served_model_name: Name | Annotated[list[Name], Field(min_length=1)] | None = Field(
        default=None, description="The model's name in the API, or several. null is the model as it was given."
    )
    max_queue: Count = Field(default=4096, description="With this many sequences running or waiting, answer 429.")
    allowed_origins: Names = Field(
        default=[], description="Origins of web pages that may call the server, such as https://app.example.com."
    )
    allowed_hosts: Names = Field(
        default=[], description="Other names for a server on loopback with no key, such as a proxy's."
    )
    enable_admin_routes: bool = Field(
        default=False,
        description="Add the routes for adapters, new weights and sleep. Off loopback, they need an API key.",
    )
    shutdown_timeout: Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_refuse_bool)] = Field(
        default=300.0, description="Seconds that running requests get to finish after SIGTERM."
    )
    root_path: Annotated[str, AfterValidator(_check_root_path)] | None = Field(
        default=None, description="A prefix, such as /llm, under which every route is served too."
    )
    max_logprobs: Annotated[int, Field(ge=-1), BeforeValidator(_refuse_bool)] = Field(
        default=100, description="The most log-probabilities that a request may ask for at a token. -1 is all."
    )
    return_tokens_as_token_ids: bool = Field(
        default=False, description="The default of the request's field: log-probabilities name a token token_id:N."
    )
    enable_force_include_usage: bool = Field(
        default=False, description="Put usage in every chunk of a chat's or completion's stream, asked for or not."
    )
    enable_tokenizer_info_endpoint: bool = Field(
        default=False, description="Add /tokenizer_info, which shows clients the special tokens and the chat template."
    )

    def names(self, model: str) -> list[str]:
        """The names that the API knows the model by. Answers carry the first."""
        return _listed(self.served_model_name or model)


class Config(Section):
    model: Location | None = Field(
        default=None, description="A hub id or a folder. MODEL, or the first argument of LLM, wins."
    )
    base_model: Location | None = Field(
        default=None, description="For a PEFT adapter, the model to merge it into. null is the one that it names."
    )
    tokenizer: Location | None = Field(
        default=None, description="The hub id or folder whose tokenizer to use. null is the model's own."
    )
    chat_template: Location | None = Field(
        default=None, description="A Jinja file, or its text, in place of the tokenizer's chat template."
    )
    registry_file: Location | None = Field(
        default=None, description="A registry of your own, layered over ours. null is $AUTODEPLOY_REGISTRY, if set."
    )
    dtype: Annotated[Literal["auto", "float32", "bfloat16", "float16"], _spelt(str.lower, "dtype")] = Field(
        default="auto",
        description="The type of weights and activations. auto is the checkpoint's on a GPU, "
        "and the fastest accurate one on a CPU.",
    )
    device: Annotated[str, _spelt(str.lower), AfterValidator(_check_device)] = Field(
        default="auto", description="cpu, cuda or cuda:N. auto takes a GPU if there is one."
    )
    max_seq_len: Count | None = Field(
        default=None,
        description="The most tokens in a request, prompt and output together. null is the model's limit, "
        "lowered with a notice to what fits; a given value that cannot fit is an error.",
    )
    max_batch_size: Count = Field(default=256, description="The most requests that run at once.")
    max_num_tokens: Count = Field(default=8192, description="The most tokens in one step.")
    enable_chunked_prefill: bool = Field(
        default=True,
        description="Split a prompt over several steps. When off, a prompt longer than max_num_tokens is refused.",
    )
    load_format: Annotated[Literal["auto", "dummy"], _spelt(str.lower, "load_format")] = Field(
        default="auto",
        description="auto reads the safetensors files. dummy makes seeded random weights, "
        "at the config's initializer_range.",
    )
    skip_tokenizer_init: bool = Field(
        default=False, description="Load no tokenizer: prompts and results are then token ids."
    )
    revision: str | None = Field(default=None, description="The branch, tag or commit of a hub model.")
    trust_remote_code: bool = Field(default=False, description="Let the checkpoint run its own Python code.")
    model_kwargs: dict[str, Any] = Field(default={}, description="Overrides of the model's transformers config.")
    generation_config: Annotated[Literal["auto", "neutral"], _spelt(str.lower, "generation_config")] = Field(
        default="auto", description="auto applies the model's generation settings. neutral takes only its end tokens."
    )
    override_generation_config: dict[str, Any] = Field(
        default={}, description="Keys that replace those of the model's generation_config.json. null removes one."
    )
    seed: Annotated[int, BeforeValidator(_refuse_bool)] | None = Field(
        default=None, description="Seeds the requests that have no seed, so that the same calls give the same results."
    )
    quantization: Annotated[Literal["fp8"] | None, _spelt(str.lower)] = Field(
        default=None, description="fp8 quantises weights as they load. A quantised checkpoint needs no setting."
    )
    world_size: Count = Field(default=1, description="How many devices the model is split over, one process each.")
    gpu_memory_utilization: Fraction | None = Field(
        default=None,
        description="The part of a GPU's whole memory for weights, working space and cache together. "
        "It takes the place of kv_cache_config.free_gpu_memory_fraction.",
    )
    kv_cache_config: KvCacheConfig = Field(default=KvCacheConfig(), description="The KV cache's layout and size.")
    scheduler_config: SchedulerConfig = Field(default=SchedulerConfig(), description="How requests share a step.")
    cuda_graph_config: CudaGraphConfig | None = Field(
        default=CudaGraphConfig(), description="Which steps run as CUDA graphs. null turns graphs off."
    )
    speculative_config: SpeculativeConfig | None = Field(
        default=None, description="Speculative decoding, which verifies several drafted tokens in a step. null is off."
    )
    multimodal_config: MultimodalConfig = Field(default=MultimodalConfig(), description="Images in requests.")
    enable_lora: bool = Field(default=False, description="Let each request have a LoRA adapter of its own.")
    # The head reads a row's slot as a number in bfloat16, which is exact up to 256.
    max_loras: Annotated[Count, Field(le=256)] = Field(
        default=8, description="The most adapters on the device at once. More wait in host memory."
    )
    max_lora_rank: Count = Field(default=64, description="The highest rank of an adapter. It costs memory, not time.")
    max_expert_lora_rank: Annotated[int, Field(ge=0), BeforeValidator(_refuse_bool)] | None = Field(
        default=None,
        description="The same for adapters on experts, which then run unfused. 0 leaves them no room, and null is "
        "as much of max_lora_rank as fits in 2 GiB.",
    )
    max_cpu_loras: Count = Field(
        default=32, description="How many adapters that were given by their paths stay in host memory when unused."
    )
    lora_modules: dict[Name, Location] = Field(
        default={}, description="Adapters to load at start-up: a folder or hub id for each name. Turns enable_lora on."
    )
    chat_config: ChatConfig = Field(default=ChatConfig(), description="How chats are written and read.")
    server: ServerConfig = Field(default=ServerConfig(), description="The HTTP server. Only `serve` reads it.")
    enable_sleep_mode: bool = Field(
        default=False, description="Hold the weights and the cache so that `sleep` can give the GPU's memory back."
    )
    verify: bool = Field(
        default=False, description="At start-up, check that each transform keeps the graph's results. Slow."
    )
    plugins: list[Annotated[str, BeforeValidator(_path_as_text)]] = Field(
        default=[],
        description="Modules or .py files that register transforms. A file is relative to the YAML that names it.",
    )
    # Their default list is in default.yaml alone, and the pipeline checks names and options.
    transforms: dict[str, Annotated[dict[str, Any], AfterValidator(_read_switch)]] = Field(
        default={},
        description="Graph transforms, in the order that they run. Each takes enabled, before or after, "
        "and its own options.",
    )

    _origins: dict[str, str] = PrivateAttr(default={})

    def origin(self, key: str) -> str:
        """Where a dotted key got its value, such as "my.yaml:12" or "an argument"."""
        return origin(self._origins, key)

    @property
    def uses_lora(self) -> bool:
        return self.enable_lora or bool(self.lora_modules)

    @property
    def model_location(self) -> str:
        """`model`, which `load_config` always sets."""
        assert self.model is not None
        return self.model


def origin(origins: dict[str, str], key: str, default: str = "the default") -> str:
    """The origin of a dotted key, or else of the nearest setting that holds it."""
    while key and key not in origins:
        key = key.rpartition(".")[0]
    return origins.get(key, default)
