"""Choose and launch the kernels that score an indexer's keys."""

import ctypes

import torch
from torch import Tensor

from autodeploy.custom_ops.indexer.selection import Selection
from autodeploy.custom_ops.launch.kernel import current_gpu, kernel
from autodeploy.custom_ops.launch.vectors import ceil_div

_WARPS = 8  # in a block, of which an SM has the registers for one
_MOST_WARPS = 1 << 14  # in a grid, since even an idle one takes time
_USUAL_KEYS = 256  # that one warp scores, unless that would leave the GPU idle
_TILE_KEYS = 16

# These must equal teams.cuh's.
_TEAM_HEADS = 512
_TEAM_TILE_KEYS = 64
_STAGED_KEYS = 4 * _TEAM_TILE_KEYS
_TEAM_THREADS = 384

_TEAM_WAVES = range(4, 9)  # of blocks. There are several, since the teams of a step may have unequal work
_FEWEST_TOKENS = 64  # A smaller step hardly has a prompt, and would only pay for the launch.


class _Scoring(ctypes.Structure):
    """`Scoring` of scoring.cuh."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("query", "weights", "cache", "table", "slots", "positions")),
        *((name, ctypes.c_int) for name in ("table_stride", "score_stride", "tokens", "parts", "teams")),
    )


def score(
    scores: Tensor,
    selection: Selection,
    query: Tensor,
    weights: Tensor | None,
    cache: Tensor,
    table: Tensor,
    slots: Tensor,
    positions: Tensor,
) -> None:
    """Fill `scores`, of [tokens, lists, candidates], for the tokens that cannot keep all their candidates."""
    gpu = current_gpu()
    tokens, heads, dim = query.shape
    whole_tiles = not selection.by_head or selection.group_size % _TEAM_TILE_KEYS == 0
    has_wgmma = gpu.capability == 90 and whole_tiles and heads in (4, 8, 16, 32, 64, 128) and dim in (64, 128)
    team_tokens = _TEAM_HEADS // heads if has_wgmma else 0
    teams = tokens // team_tokens if team_tokens and tokens >= _FEWEST_TOKENS else 0
    defines = {
        **selection.defines(),
        "BF16": query.dtype == torch.bfloat16,
        "HEADS": heads,
        "DIM": dim,
        "TOKENS_PER_BLOCK": cache.shape[2],
        "TEAM_TOKENS": team_tokens,
    }
    usual_part = ceil_div(_USUAL_KEYS, selection.group_size) if selection.by_head else _USUAL_KEYS
    wave = gpu.multiprocessors * _WARPS
    parts_at_pinned_length = min(ceil_div(scores.shape[2], usual_part), _MOST_WARPS // tokens)
    parts = max(1, wave // tokens, parts_at_pinned_length)
    pointers = [None if each is None else each.data_ptr() for each in (query, weights, cache, table, slots, positions)]
    scoring = _Scoring(*pointers, table.stride(0), scores.shape[2], tokens, parts, teams)

    name = "score_blocks" if selection.by_head else "score_keys"
    kernel(
        name,
        **defines,
        WARPS=_WARPS,
        WAVE=wave,
        USUAL_PART=usual_part,
        PART_UNIT=1 if selection.by_head else _TILE_KEYS,
    ).launch((ceil_div(tokens * parts, _WARPS),), 32 * _WARPS, scores, scoring)
    if teams:
        grid = teams, _team_parts(teams, gpu.multiprocessors)
        shared = (_TEAM_HEADS + _STAGED_KEYS) * dim * query.itemsize + 128  # The rest is for the barriers.
        kernel(f"{name}_wgmma", **defines).launch(grid, _TEAM_THREADS, scores, scoring, shared=shared)


def _team_parts(teams: int, multiprocessors: int) -> int:
    """Into how many parts to cut a team's keys, so that the last wave of blocks is nearly full."""
    choices = [max(1, waves * multiprocessors // teams) for waves in _TEAM_WAVES]
    return min(choices, key=lambda parts: ceil_div(teams * parts, multiprocessors) / parts)
