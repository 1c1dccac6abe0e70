"""Attention whose keys and values are projections of a cached latent."""

from typing import Any

import torch
from torch import Tensor

from autodeploy.custom_ops.attention import latent_kernels
from autodeploy.custom_ops.attention.attention_kernels import Scoring, Selected
from autodeploy.custom_ops.attention.cached_attention import cached_attention, unsupported
from autodeploy.custom_ops.attention.layer import Layer
from autodeploy.custom_ops.launch import kernel
from autodeploy.custom_ops.launch.library import cuda, fake, op, references, torch_path
from autodeploy.custom_ops.launch.vectors import VECTOR


def latent_unsupported(query: Tensor, cache: Tensor, weight: Tensor) -> str | None:
    """Why the kernels do not cover these shapes and dtypes on the current GPU, or None if they do."""
    sizes = latent_kernels.Sizes.of(query, cache, weight)
    if reason := unsupported(latent_kernels.absorbed_example(query, cache), cache, sizes.RANK):
        return reason
    if not sizes.OWN:
        return "the latent attention kernels take keys that have a part of their own"
    if any(size % VECTOR or size > 256 for size in (query.shape[2], sizes.VALUE)):
        return (
            "the latent attention kernels take keys and values that are multiples of 8 up to 256, "
            f"not {query.shape[2]} and {sizes.VALUE}"
        )
    return None


@op()
def latent_attention(
    query: Tensor,
    cache: Tensor,
    table: Tensor,
    decodes: Tensor,
    prefills: Tensor,
    sinks: Tensor | None,
    weight: Tensor,
    *,
    scale: float,
    window: int,
    softcap: float,
    backend: str,
    chunk: int = 0,
    plan: Tensor | None = None,
    selected: Tensor | None = None,
    slots: Tensor | None = None,
) -> Tensor:
    """cached_attention for a cache that holds each token's latent, followed by the part of its key that heads share.

    query: [tokens, heads, own + shared]
    weight: [heads, own + value_dim, rank], which makes the rest of a head's key, and its value, from the latent.
        It must be a constant, since the kernels read it while earlier ones still run.
    """
    sizes = latent_kernels.Sizes.of(query, cache, weight)
    to_key, to_value = weight.split([sizes.OWN, sizes.VALUE], 1)
    # q . (K c) is (K^T q) . c, and a weighted sum of V c is V times the weighted sum of c.
    absorbed = torch.cat([_by_head(query[..., : sizes.OWN], to_key), query[..., sizes.OWN :]], 2)
    options = {"scale": scale, "window": window, "softcap": softcap, "chunk": chunk, "backend": backend}
    attend = references[cached_attention]
    mixed = attend(absorbed, cache, table, decodes, prefills, sinks, **options, value_dim=sizes.RANK, selected=selected)
    return _by_head(mixed, to_value.mT).contiguous()


def _by_head(rows: Tensor, matrices: Tensor) -> Tensor:
    return torch.bmm(rows.transpose(0, 1), matrices).transpose(0, 1)


@fake(latent_attention)
def _(query: Tensor, cache: Tensor, *args: Any, **kwargs: object) -> Tensor:
    return query.new_empty(*query.shape[:2], latent_kernels.Sizes.of(query, cache, args[-1]).VALUE)


@cuda(latent_attention)
def _(*tensors: Any, **options: Any) -> Tensor:
    query, cache, table, decodes, prefills, sinks, weight = tensors
    if options["backend"] == "torch":
        return references[latent_attention](*tensors, **options)
    if reason := latent_unsupported(query, cache, weight):
        return torch_path(latent_attention, reason)(*tensors, **options)
    absorbed = latent_kernels.absorbed_example(query, cache)
    layer = Layer.of(absorbed, cache, options["window"], options.get("chunk", 0), value_dim=weight.shape[2])
    scoring = Scoring(sinks, options["scale"], options["softcap"])
    division = options.get("plan"), Selected.of(options)
    return latent_kernels.run(
        kernel.current_gpu(), layer, query, cache, table, decodes, prefills, weight, scoring, *division
    )
