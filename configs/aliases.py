"""vLLM's and TensorRT-LLM's names for what we do too. Each works as a keyword, a YAML key and a flag.

docs/migrating.md lists them. refusals.py has the names that we cannot honour.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from pydantic import TypeAdapter


def _token_count(value: Any) -> Any:
    """As in vLLM, 32k is 32,000 and 32K is 32,768."""
    if isinstance(value, str) and (match := re.fullmatch(r"([0-9]+(?:\.[0-9]+)?)([kKmM])", value)):
        return int(float(match[1]) * {"k": 1000, "K": 1 << 10, "m": 1000_000, "M": 1 << 20}[match[2]])
    return value


def _context_length(value: Any) -> Any:
    return None if value in (-1, "auto") else _token_count(value)


def _image_limit(limits: Any) -> Any:
    """vLLM has a limit for each modality. The others can only be 0 here."""
    if not isinstance(limits, dict) or any(limit for kind, limit in limits.items() if kind != "image"):
        raise ValueError('a mapping such as {"image": 4}, since only images are served')
    return limits.get("image", 8)


def _switch(on: Any, off: Any) -> Callable[[Any], Any]:
    def convert(value: Any) -> Any:
        try:
            return on if TypeAdapter(bool).validate_python(value) else off
        except ValueError:
            raise ValueError("true or false") from None

    return convert


class Alias(NamedTuple):
    setting: str  # dotted
    convert: Callable[[Any], Any] | None = None  # from their value to ours; its ValueError says what is wanted
    is_switch: bool = False  # as a flag it takes no value, and has a --no- form


# A key may be dotted, for a name inside a section. None for its value means unset, as it does in vLLM.
ALIASES = {
    "max_model_len": Alias("max_seq_len", _context_length),
    "max_num_seqs": Alias("max_batch_size"),
    "max_num_batched_tokens": Alias("max_num_tokens", _token_count),
    "tensor_parallel_size": Alias("world_size"),
    "tp_size": Alias("world_size"),
    "enable_prefix_caching": Alias("kv_cache_config.enable_block_reuse", is_switch=True),
    "kv_cache_dtype": Alias("kv_cache_config.dtype"),
    "kv_offloading_size": Alias("kv_cache_config.host_cache_size", lambda size: f"{size}GiB"),
    "block_size": Alias("kv_cache_config.tokens_per_block"),
    "free_gpu_memory_fraction": Alias("kv_cache_config.free_gpu_memory_fraction"),
    "kv_cache_free_gpu_memory_fraction": Alias("kv_cache_config.free_gpu_memory_fraction"),
    "enforce_eager": Alias("cuda_graph_config", _switch(None, {}), is_switch=True),
    "hf_overrides": Alias("model_kwargs"),
    "skip_loading_weights": Alias("load_format", _switch("dummy", "auto"), is_switch=True),
    "speculative_config.decoding_type": Alias("speculative_config.method"),
    "speculative_config.max_draft_len": Alias("speculative_config.num_speculative_tokens"),
    "speculative_config.speculative_model": Alias("speculative_config.model"),
    "speculative_config.speculative_model_dir": Alias("speculative_config.model"),
    "language_model_only": Alias("multimodal_config.max_images", _switch(0, 8), is_switch=True),
    "limit_mm_per_prompt": Alias("multimodal_config.max_images", _image_limit),
    "limit_mm_per_prompt.image": Alias("multimodal_config.max_images"),
    "allowed_media_domains": Alias("multimodal_config.allowed_media_domains"),
    "default_chat_template_kwargs": Alias("chat_config.default_chat_template_kwargs"),
    "host": Alias("server.host"),
    "port": Alias("server.port"),
    "served_model_name": Alias("server.served_model_name"),
    "allowed_origins": Alias("server.allowed_origins"),
    "shutdown_timeout": Alias("server.shutdown_timeout"),
    "root_path": Alias("server.root_path"),
    "max_logprobs": Alias("server.max_logprobs"),
    "return_tokens_as_token_ids": Alias("server.return_tokens_as_token_ids", is_switch=True),
    "enable_force_include_usage": Alias("server.enable_force_include_usage", is_switch=True),
    "enable_tokenizer_info_endpoint": Alias("server.enable_tokenizer_info_endpoint", is_switch=True),
}

# Their names for a setting's values.
VALUE_ALIASES = {
    "dtype": {"half": "float16", "float": "float32"},
    "kv_cache_config.dtype": {"fp8_e4m3": "fp8"},
    "generation_config": {"vllm": "neutral"},
    "load_format": {"safetensors": "auto", "hf": "auto"},
}

# Flags that only the command line has.
FLAG_ALIASES = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-q": "--quantization",
    "-sc": "--speculative-config",
    "--extra-llm-api-options": "--config",
}

# Names that are accepted with a notice, since we do without being asked what they turn on.
NOT_NEEDED = {
    "enable_auto_tool_choice": "tool calls are always read",
    "tool_call_parser": "the format of tool calls is read from the chat template",
    "reasoning_parser": "the format of reasoning is read from the chat template",
}

# Names that are accepted with these values alone, which ask for what we do anyway.
ALREADY_SO: dict[str, tuple[Any, ...]] = {
    "runner": ("auto", "generate", "pooling"),
    "task": ("auto", "generate", "embed", "classify", "score"),
    "convert": ("auto", "none", "embed"),
    "tokenizer_mode": ("auto", "hf"),
    "config_format": ("auto", "hf"),
    "model_impl": ("auto", "transformers"),
    "backend": ("pytorch", "_autodeploy"),
    "guided_decoding_backend": ("auto", "guidance", "llguidance"),
    "structured_outputs_config.backend": ("auto", "guidance"),
    "chat_template_content_format": ("auto",),
    "limit_mm_per_prompt.video": (0,),
    "limit_mm_per_prompt.audio": (0,),
    "enable_log_requests": (False,),  # These two are about logging prompts.
    "disable_log_requests": (True,),
    "logprobs_mode": ("raw_logprobs",),
    "scheduling_policy": ("fcfs",),
    "distributed_executor_backend": ("mp",),
    "async_scheduling": (True,),
    "disable_overlap_scheduler": (False,),
    "enable_prompt_tokens_details": (True,),
    "enable_request_id_headers": (True,),
    "enable_server_load_tracking": (True,),
    "enable_expert_parallel": (False,),
    "enable_attention_dp": (False,),
    "pipeline_parallel_size": (1,),
    "pp_size": (1,),
    "data_parallel_size": (1,),
    "max_beam_width": (1,),
    "speculative_config.rejection_sample_method": ("standard", "synthetic"),
    "cpu_offload_gb": (0,),
    "swap_space": (0,),
}


def is_switch(name: str) -> bool:
    """Whether the flag of an alias, or of another name above, stands alone."""
    if name in ALIASES:
        return ALIASES[name].is_switch
    return name.startswith("enable_") or isinstance(ALREADY_SO.get(name, [None])[0], bool)
