"""Build the transformers model without its weights."""

import math
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedConfig, PreTrainedModel

from autodeploy.errors import UnsupportedModelError
from autodeploy.model.task import Task

_LARGE = 2**20  # In elements.
_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.randn, torch.rand)


def build_skeleton(
    config: PreTrainedConfig, task: Task, dtype: torch.dtype, trust_remote_code: bool, auto_class: Any = None
) -> Any:
    """The model with real buffers and vectors, but with matrices that take no memory.

    Building all of it on the meta device would lose buffers that no checkpoint holds, such as rope's frequencies.
    """
    auto_class = auto_class or task.auto_class(config)

    def build() -> Any:
        with register_module_parameter_registration_hook(_matrix_to_meta), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            options = {"dtype": dtype, "attn_implementation": "eager", "trust_remote_code": trust_remote_code}
            return auto_class.from_config(config, **options)

    try:
        model = _without_large_matrices(build)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise UnsupportedModelError(
            f"transformers cannot build {config.model_type} with {auto_class.__name__}: {cause}"
        ) from error
    _put_in_stand_ins(model, dtype)
    return model.eval()


def _matrix_to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
    if parameter.ndim < 2 or parameter.is_meta:
        return None
    return nn.Parameter(parameter.to("meta"), requires_grad=False)


def _without_large_matrices(build: Callable[[], nn.Module]) -> nn.Module:
    """A large matrix is nearly always a weight, so it is never allocated.

    If one turns out to be a table that the model computes, such as a mask, the model is built again with more of them
    real. `torch.empty` is given up last, since torch's own layers use it for their weights.
    """
    for factories in (_FACTORIES, (torch.empty,)):
        with suppress(RuntimeError), _LargeMatricesOnMeta(factories):
            model = build()
            if not _lost_a_table(model):
                return model
    return build()


class _LargeMatricesOnMeta(TorchFunctionMode):
    def __init__(self, factories: Collection[Callable[..., Tensor]]) -> None:
        super().__init__()
        self._factories = factories

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in self._factories and args:
            shape = args[0] if isinstance(args[0], tuple | list) else args
            if len(shape) > 1 and math.prod(shape) >= _LARGE:
                kwargs = kwargs | {"device": "meta"}
        return func(*args, **kwargs)


def _lost_a_table(model: nn.Module) -> bool:
    attributes = [item for module in model.modules() for item in vars(module).values() if isinstance(item, Tensor)]
    return any(tensor.is_meta for tensor in (*model.buffers(), *attributes))


def _put_in_stand_ins(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Give each weight the dtype that loading would, and each meta tensor a stand-in of one element."""
    kept_precise = model._get_dtype_plan(dtype)  # from_pretrained follows it, and from_config does not.
    stand_ins: dict[Tensor, Tensor] = {}  # Tied weights stay one object.
    stored = model.state_dict().keys()
    buffers = [(name, buffer) for name, buffer in model.named_buffers(remove_duplicate=False) if name in stored]
    for name, tensor in [*model.named_parameters(remove_duplicate=False), *buffers]:
        wanted = next((to for pattern, to in kept_precise.items() if re.search(pattern, name)), tensor.dtype)
        data = torch.zeros((), dtype=wanted).expand(tensor.shape) if tensor.is_meta else tensor.data.to(wanted)
        stand_in = nn.Parameter(data, False) if isinstance(tensor, nn.Parameter) else data
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, stand_ins.setdefault(tensor, stand_in))
