"""Run a tower that has no weights yet, for the shapes of its results alone."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from autodeploy.custom_ops.vision.packed_attention import packed_attention

# These take nearly all of a tower's time. Everything else runs as it is, since some of it counts patches.
_SKIPPED = {
    *(functional.linear, functional.conv2d, functional.conv3d, functional.scaled_dot_product_attention),
    *(functional.gelu, functional.silu, functional.layer_norm, functional.softmax, torch.matmul, Tensor.matmul),
    packed_attention,
}


class DryRun(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.used: set[Tensor] = set()  # These are the parameters that were read.
        self.largest_bytes = 0  # This is the size of the largest result of a skipped function.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _SKIPPED:
            meta_args, meta_kwargs = tree_map_only(Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
            example = func(*meta_args, **meta_kwargs)
            self.largest_bytes = max(self.largest_bytes, example.nbytes)
            result = torch.ones_like(example, device="cpu")
        elif func is torch._grouped_mm:  # It is a tower's experts, and takes only some dtypes and strides even on meta.
            rows, weights, *_ = args
            result = torch.ones(len(rows), weights.shape[-1], dtype=rows.dtype)
        else:
            result = func(*args, **kwargs)
        if isinstance(result, Tensor):
            self.used.update(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, nn.Parameter))
        return result
