"""Work out what lies between an attention's products and its softmax, by evaluating it.

The evaluation takes pairs of a query and a key, and gives what each of a few trial scores becomes. A pair is either
hidden, or its score is scaled and perhaps capped. Every pair is tried in sequences of up to some thousands of tokens.
In a longer one, the pairs are those around each edge of the mask, and random ones.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from autodeploy.core.cache_spec import FULL_ATTENTION
from autodeploy.model.tracing.obstacles import Obstacle

# From a length, the trial scores and the pairs' queries and keys, to what each trial becomes: [trials, heads, pairs].
# The last two axes may have size 1.
Scores = Callable[[int, Tensor, Tensor, Tensor], Tensor]

_TINY = 2.0**-40  # A cap changes nothing here.
_HUGE = 2.0**100  # A cap is all that is left here.
_TRIALS = torch.tensor([0, _TINY, -3.7, 0.4, 29, -1e4, 1e4, _HUGE], dtype=torch.float64)[:, None, None]
_MODEST_TRIALS = 5
_HIDDEN = -9e3  # The least that models subtract is 10,000, which half precision rounds.
_LONGEST = 2**22
_SHORT_LENGTHS = (2, 7, 48)
_MOST_TRIED_WHOLE = 2048
_PAIRS_AT_ONCE = 2**17
_MASK_REMEDY = (
    "Let query q see exactly the keys k with `k <= q`, and at most `q - k < window` or `q // n == k // n` too."
)


class Reach(NamedTuple):
    """Which keys a query sees. `window` counts the query's own token."""

    window: int = FULL_ATTENTION
    causal: bool = True
    chunked: bool = False

    def sees(self, queries: Tensor, keys: Tensor) -> Tensor:
        visible = keys <= queries if self.causal else torch.ones_like(keys, dtype=torch.bool)
        if self.chunked:
            return visible & (queries // self.window == keys // self.window)
        return visible & ((queries - keys).abs() < self.window) if self.window else visible


class Scoring(NamedTuple):
    reach: Reach
    scale: float
    softcap: float


def read_scoring(scores: Scores, limit: int | None, must_be_causal: bool) -> Scoring:
    """`limit` is the longest sequence that the graph holds for."""
    longest = min(limit or _LONGEST, _LONGEST)

    def sees(queries: Tensor, keys: Tensor) -> Tensor:
        return (scores(longest, _TRIALS[:1], queries, keys)[0, 0] > _HIDDEN).expand(len(queries))

    window = _first_to_lose_the_start(sees, longest)
    causal = must_be_causal or not sees(torch.tensor([0]), torch.tensor([1]))
    chunked = causal and window > 1 and not sees(torch.tensor([window]), torch.tensor([window - 1]))
    reach = Reach(window, causal, bool(chunked))
    scale, softcap = _scale_and_cap(scores(longest, _TRIALS, torch.tensor([0]), torch.tensor([0]))[:, 0, 0])
    scoring = Scoring(reach, scale, softcap)
    for length, queries, keys in sample_pairs(limit, window):
        _compare(scores(length, _TRIALS, queries, keys), scoring, queries, keys)
    # A stored mask can be odd at any one pair, but it bounds the length. Otherwise a shorter sequence does.
    length = longest if longest <= _MOST_TRIED_WHOLE else _MOST_TRIED_WHOLE // 4
    for pairs in torch.arange(length**2).split(_PAIRS_AT_ONCE):
        queries = pairs // length
        keys = pairs % length
        _compare(scores(length, _TRIALS[:1], queries, keys), scoring, queries, keys)
    return scoring


def _first_to_lose_the_start(sees: Callable[[Tensor, Tensor], Tensor], length: int) -> int:
    """The first query that does not see key 0, which is the size of a window or a chunk."""
    low = 1
    high = length - 1
    while True:
        queries = torch.linspace(low, high, min(256, high - low + 1), dtype=torch.float64).long()
        blind = queries[~sees(queries, torch.zeros_like(queries))]
        if not len(blind):
            return FULL_ATTENTION
        high = int(blind[0])
        low = max((int(query) + 1 for query in queries[queries < high][-1:]), default=high)
        if low == high:
            return high


def _scale_and_cap(results: Tensor) -> tuple[float, float]:
    scale = results[1].item() / _TINY
    is_capped = results[-1].item() < math.sqrt(_HUGE)
    return scale, results[-1].item() if is_capped else 0.0


def sample_pairs(limit: int | None, window: int) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Lengths up to `limit`, each with queries and keys. They include those around the edges of this window."""
    longest = min(limit or _LONGEST, _LONGEST)
    for length in (*(short for short in _SHORT_LENGTHS if short < longest), longest):
        yield length, *_pairs(length, window)


def _pairs(length: int, window: int) -> tuple[Tensor, Tensor]:
    if length <= max(_SHORT_LENGTHS):
        queries, keys = torch.cartesian_prod(torch.arange(length), torch.arange(length)).T
        return queries, keys
    generator = torch.Generator().manual_seed(0)

    def spread(*shape: int) -> Tensor:
        """As many numbers of each order of magnitude."""
        return (length ** torch.rand(shape, generator=generator, dtype=torch.float64)).long()

    near = torch.arange(-2, 3)
    edges = torch.tensor([2, window, 2 * window, 3 * window, length - 3])
    rows = torch.cat([(edges[:, None] + near).flatten(), spread(100)])[:, None].clamp(0, length - 1)
    chunk_starts = rows - rows % (window or length)
    around = [edge + near for edge in (rows * 0, rows, rows - window, rows + window, chunk_starts)]
    count = len(rows)
    columns = torch.cat([*around, spread(count, 16), rows - spread(count, 48), rows + spread(count, 8)], 1)
    return rows.expand_as(columns).flatten(), columns.clamp(0, length - 1).flatten()


def _compare(results: Tensor, scoring: Scoring, queries: Tensor, keys: Tensor) -> None:
    results = results.expand(-1, -1, len(queries))
    hidden = (results[:_MODEST_TRIALS] <= _HIDDEN).all(0)
    if (results[0][~hidden] != 0).any():
        raise Obstacle(
            "Its attention adds a bias to the scores",
            "Our attention has no bias. A mask must be boolean, or add exactly 0 and -inf. For positions, use rope.",
        )
    wrong = (hidden == scoring.reach.sees(queries, keys)).any(0)
    if wrong.any():
        first = int(wrong.nonzero()[0])
        query = int(queries[first])
        key = int(keys[first])
        if key > query and scoring.reach.causal:
            raise Obstacle(f"Its attention is not causal: token {query} sees the later token {key}", _MASK_REMEDY)
        verb = "does not see" if hidden[:, first].any() else "sees"
        reason = f"Its attention mask is neither causal, windowed nor chunked: token {query} {verb} token {key}"
        raise Obstacle(reason, _MASK_REMEDY)
    expected = _TRIALS[: len(results)] * scoring.scale
    if scoring.softcap:
        expected = scoring.softcap * torch.tanh(expected / scoring.softcap)
    if scoring.scale <= 0 or not (torch.isclose(results, expected, rtol=1e-6, atol=0) | hidden).all():
        raise Obstacle(
            "Its attention changes the scores by more than one scale and a tanh cap",
            "Apply anything else, such as a scale for each head or position, to the queries before their product.",
        )
