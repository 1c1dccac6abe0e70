"""Which slot each row of a batch takes its adapter from. The base model has the slot -1.

The products take that in one of two forms:

- A vector with each row's slot, which an earlier op may compute.
- Tiles, which the host makes: [tiles, 1 + TILE]. Each is a slot and then up to TILE of its rows, filled up with -1.
  The kernels read an adapter once for a whole tile, and before their inputs are ready.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

TILE = 16
BASE = -1


def most_tiles(rows: int, slots: int) -> int:
    """Each slot may leave one tile partly empty, and so may the base model."""
    return min(rows, rows // TILE + slots + 1)


def make_tiles(row_slots: NDArray[np.int32], max_rows: int, slots: int) -> NDArray[np.int32]:
    """The rows that may pad the batch go to the base model. They come last, so a batch needs only `most_tiles`."""
    tiles = np.full((most_tiles(max_rows, slots), 1 + TILE), -1, np.int32)
    members = {slot: np.flatnonzero(row_slots == slot) for slot in set(row_slots.tolist()) - {BASE}}
    members[BASE] = np.concatenate([np.flatnonzero(row_slots == BASE), np.arange(len(row_slots), max_rows)])
    first = 0
    for slot, rows in members.items():
        filled = np.concatenate([rows, np.full(-len(rows) % TILE, -1)]).reshape(-1, TILE)
        tiles[first : first + len(filled), 0] = slot
        tiles[first : first + len(filled), 1:] = filled
        first += len(filled)
    return tiles


def slots_of_rows(assignment: Tensor, rows: int) -> Tensor:
    """Either form as the first."""
    if assignment.ndim == 1:
        return assignment
    places = assignment[:, 1:].long()
    places = places.where((places >= 0) & (places < rows), rows)
    slots = torch.full((rows + 1,), BASE, dtype=assignment.dtype, device=assignment.device)
    return slots.scatter_(0, places.flatten(), assignment[:, :1].expand_as(places).flatten())[:rows]
