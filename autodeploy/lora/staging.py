"""Lay an adapter out in host memory just as a slot holds it, so that filling a slot takes nothing but copies."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from autodeploy.custom_ops.launch.vectors import ceil_div
from autodeploy.custom_ops.lora.products import GROUP
from autodeploy.lora.weights import AdapterWeights, Change, Target
from autodeploy.runtime.devices import running_on
from autodeploy.transforms.graph import value
from autodeploy.transforms.lora.origins import Indices, Origin
from autodeploy.transforms.lora.sites import Site

_ALIGNMENT = 16


class Copy(NamedTuple):
    targets: Tensor  # Its first axis has the slots.
    source: Tensor


def stage(weights: AdapterWeights, sites: list[Site], constants: Mapping[str, object]) -> list[Copy]:
    """`constants` are the device's, which takes only its own part of a split model's adapter."""
    copies = []
    for site in sites:
        changes = [weights.changes.get(Target(site.kind, layer.name or "")) for layer in site.layers]
        for name, part, source in _contents(site, changes):
            target = constants[name]
            assert isinstance(target, Tensor)
            copies.append(Copy(target[:, *part].unflatten(0, (-1, site.experts)), source))
    device = copies[0].targets.device
    if device.type != "cuda":
        return copies
    with running_on(device):
        return _pinned(copies)


def _contents(site: Site, changes: list[Change | None]) -> list[tuple[str, tuple[int | slice, ...], Tensor]]:
    """The names of constants, each with a part of a slot and its values. All values have an axis of experts."""
    dtype = value(site.a).dtype
    outputs = value(site.b).shape[2]
    usages = torch.zeros(site.experts, len(changes), 2, dtype=torch.int32)
    contents: list[tuple[str, tuple[int | slice, ...], Tensor]] = [(site.usages.name, (), usages)]
    ranks = [change.a.shape[-2] if change and site.adds_product else 0 for change in changes]
    groups = ceil_div(max(ranks), GROUP)
    b = torch.zeros(site.experts, outputs, groups * GROUP, dtype=dtype)
    affine = torch.tensor([1.0, 0.0])[None, :, None].repeat(1, 1, outputs)
    end = 0
    for index, (layer, change, rank) in enumerate(zip(site.layers, changes, ranks, strict=True)):
        own = slice(end, end + len(layer.rows))
        end = own.stop
        if change is None:
            continue
        if rank:
            a = torch.zeros(site.experts, ceil_div(rank, GROUP) * GROUP, len(layer.columns), dtype=dtype)
            a[:, :rank] = _part(_own_experts(change.a, layer), 2, layer.columns)
            b[:, own, :rank] = _part(_own_experts(change.b, layer), 1, layer.rows)
            contents.append((site.a.name, (index, slice(a.shape[1])), a))
            usages[:, index, 0] = ceil_div(rank, GROUP)
        if change.scale is not None:
            affine[0, 0, own] = _part(change.scale, 0, layer.rows)
        # Ranks that split a layer's inputs add up their results, and the sum must have the offset once.
        if change.offset is not None and layer.columns[0] == 0:
            affine[0, 1, own] = _part(change.offset, 0, layer.rows)
        usages[:, index, 1] = change.scale is not None or change.offset is not None
    if groups:
        contents.append((site.b.name, (slice(groups),), b.unflatten(2, (groups, GROUP)).transpose(1, 2)))
    if site.affine and usages[..., 1].any():
        contents.append((site.affine.name, (), affine))
    return contents


def _own_experts(factor: Tensor, layer: Origin) -> Tensor:
    return _part(factor, 0, layer.entries[0]) if factor.ndim == 3 else factor[None]


def _part(tensor: Tensor, axis: int, entries: Indices) -> Tensor:
    if (entries[1:] == entries[:-1] + 1).all():
        return tensor.narrow(axis, int(entries[0]), len(entries))
    return tensor.index_select(axis, torch.from_numpy(entries))


def _pinned(copies: list[Copy]) -> list[Copy]:
    """The sources move into one allocation, since each one holds up other threads' launches."""
    sizes = [ceil_div(copy.source.nbytes, _ALIGNMENT) * _ALIGNMENT for copy in copies]
    pieces = torch.empty(sum(sizes), dtype=torch.uint8, pin_memory=True).split(sizes)
    return [
        Copy(targets, piece[: source.nbytes].view(source.dtype).view(source.shape).copy_(source))
        for (targets, source), piece in zip(copies, pieces, strict=True)
    ]
