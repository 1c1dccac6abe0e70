"""Deploy a Hugging Face model id. The names below are the public interface; everything else is private."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from autodeploy.errors import AutoDeployError, CheckpointError, ConfigError, RequestError, UnsupportedModelError

if TYPE_CHECKING:
    from autodeploy.async_llm import AsyncLLM
    from autodeploy.cli.engine_args import EngineArgs
    from autodeploy.core.lora_request import LoRARequest
    from autodeploy.core.outputs import CompletionOutput, EncodeOutput, Logprob, RequestOutput
    from autodeploy.core.sampling_params import SamplingParams, StructuredOutputsParams
    from autodeploy.llm import LLM
    from autodeploy.transforms.pipeline import transform
    from autodeploy.transforms.program import Program

__version__ = "0.1.0"

# Imported on first use, so that `autodeploy --help` does not wait for torch.
_MODULES = {
    "AsyncLLM": "async_llm",
    "CompletionOutput": "core.outputs",
    "EncodeOutput": "core.outputs",
    "EngineArgs": "cli.engine_args",
    "LLM": "llm",
    "LoRARequest": "core.lora_request",
    "Logprob": "core.outputs",
    "Program": "transforms.program",
    "RequestOutput": "core.outputs",
    "SamplingParams": "core.sampling_params",
    "StructuredOutputsParams": "core.sampling_params",
    "transform": "transforms.pipeline",
}

__all__ = [
    "LLM",
    "AsyncLLM",
    "AutoDeployError",
    "CheckpointError",
    "CompletionOutput",
    "ConfigError",
    "EncodeOutput",
    "EngineArgs",
    "LoRARequest",
    "Logprob",
    "Program",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "UnsupportedModelError",
    "transform",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'autodeploy' has no attribute {name!r}")
    return getattr(import_module(f"autodeploy.{_MODULES[name]}"), name)
