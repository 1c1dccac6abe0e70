"""Run steps on the device. Nothing here waits for it, so the host can prepare one step while another runs."""

from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from autodeploy.configs.schema import Config
from autodeploy.core.outputs import Logprobs
from autodeploy.core.step import PENDING, Step
from autodeploy.runtime.batch import Layout, Shape, mixed_shape
from autodeploy.runtime.buckets import Buckets, powers_of_two
from autodeploy.runtime.cuda_graphs import CudaGraphs
from autodeploy.runtime.kv_memory import KvMemory
from autodeploy.runtime.logprobs import Scores, score
from autodeploy.runtime.network import Network
from autodeploy.runtime.sampler import Sampler
from autodeploy.runtime.transfer import staged, upload

SCORED_ROWS = 256  # at a time: a whole prompt's logits could take gigabytes


@dataclass
class Result:
    """A step's results. They are on their way to the host until `wait` returns."""

    tokens: Tensor | None = None
    scores: Scores | None = None
    tops: list[int] = field(default_factory=list)
    prompt_scores: list[tuple[int, int, Scores]] = field(default_factory=list)  # span, top, some of its rows
    done: torch.cuda.Event | None = None

    def wait(self) -> list[int]:
        """The token of each sampled span: -1 where the logits were not finite."""
        if self.done:
            self.done.synchronize()
        return [] if self.tokens is None else self.tokens.tolist()

    def logprobs(self) -> list[Logprobs]:
        """For each sampled span, or nothing if no request asked."""
        return self.scores.read(self.tops) if self.scores else []

    def prompt_logprobs(self) -> list[tuple[int, list[Logprobs]]]:
        return [(span, scores.read([top] * len(scores.ranks))) for span, top, scores in self.prompt_scores]


class Runner:
    def __init__(self, network: Network, kv: KvMemory, buckets: Buckets, config: Config, device: torch.device) -> None:
        batch_size = config.max_batch_size
        self._network, self._kv, self._buckets, self._device = network, kv, buckets, device
        self._sampler = Sampler(batch_size, network.vocab_size, device)
        self._graphs = CudaGraphs()
        self._layout = Layout(batch_size)
        self._row_counts = powers_of_two(batch_size)
        self._largest = mixed_shape(config.max_num_tokens, batch_size)
        self._tops: list[int | None] = [None] * batch_size  # each slot's `logprobs`
        self._longest = kv.max_seq_len
        # A CUDA graph reads and writes fixed addresses: these two.
        self._batch = torch.zeros(self._layout.size(self._largest), dtype=torch.int32, device=device)
        self._rows = network.hidden_row.new_zeros(batch_size, *network.hidden_row.shape, device=device)

    @torch.inference_mode()
    def warm_up(self, shapes: list[Shape]) -> None:
        """Run `shapes`, which between them need every kernel, and capture the graphs. All of it is padding."""
        for shape in shapes:
            self._upload(Step(), shape)
            self._body(shape)
        for count in self._row_counts:
            self._head(count)
        if captured := sorted(self._buckets.shapes(), reverse=True):
            for shape in captured:
                self._upload(Step(), shape)
                self._graphs.capture(self._body, shape)
            for count in reversed(self._row_counts):
                self._graphs.capture(self._head, count)
        score(*self._head(1), top=1)
        torch.cuda.synchronize(self._device)

    @torch.inference_mode()
    def forward(self, step: Step) -> Result:
        """Launch the step as far as its logits. `sample` must follow before the next step."""
        self._sampler.admit(step.admitted)
        for admission in step.admitted:
            self._tops[admission.slot] = admission.params.logprobs
        self._kv.assign(step.new_blocks)
        self._kv.restore(step.restored)
        if self._kv.contiguous:
            self._longest = max(map(sum, zip(step.starts, step.lengths, strict=True)))
        shape = self._buckets.shape(step)
        self._upload(step, shape)

        result = Result()
        if step.scored:
            self._score_prompts(step, self._hidden(shape), result)
        else:
            self._graphs.run(self._body, shape)
        return result

    @torch.inference_mode()
    def sample(self, step: Step, result: Result, allowed: dict[int, NDArray[np.int32]] | None = None) -> None:
        """Launch the rest. `allowed[i]` limits the i-th sampled span to the tokens whose bits are set in it."""
        if count := len(step.sampled):
            if allowed:
                logits, tokens = self._head(count, allowed)
            else:
                padded = next(size for size in self._row_counts if size >= count) if self._graphs else count
                logits, tokens = self._graphs.run(self._head, padded)
            result.tokens = tokens[:count].to("cpu", non_blocking=True)
            tops = [self._tops[step.slots[span]] for span in step.sampled]
            if tops.count(None) < count:
                result.tops = [top or 0 for top in tops]
                result.scores = score(logits[:count], tokens[:count], max(result.tops))
        if self._device.type == "cuda":
            result.done = torch.cuda.current_stream().record_event()

    def _upload(self, step: Step, shape: Shape) -> None:
        array = self._layout.pack(step, shape)
        self._batch[: len(array)].copy_(staged(array, self._device), non_blocking=True)

    def _hidden(self, shape: Shape) -> Tensor:
        """Run the body, leave the sampled rows in `_rows`, and return all rows."""
        batch = self._layout.views(self._batch, shape)
        tokens = batch["tokens"]
        tokens = torch.where(tokens == PENDING, self._sampler.last_tokens.index_select(0, batch["slots"]), tokens)
        inputs: dict[str, Any] = {**self._kv.inputs, **batch, "tokens": tokens, "max_kv_len": self._longest}
        hidden = self._network.body(inputs)
        torch.index_select(hidden, 0, batch["logit_rows"], out=self._rows[: shape.rows])
        return hidden

    def _body(self, shape: Shape) -> None:
        self._hidden(shape)  # not returned, or each graph would keep its own for good

    def _head(self, count: int, allowed: dict[int, NDArray[np.int32]] | None = None) -> tuple[Tensor, Tensor]:
        """The raw logits and the tokens of the first `count` sampled rows."""
        batch = self._layout.views(self._batch, self._largest)
        logits = self._network.head(self._rows[:count])
        candidates = _restrict(logits, allowed) if allowed else logits
        slots, positions = batch["sampled_slots"][:count], batch["sampled_positions"][:count]
        return logits, self._sampler.sample(candidates, slots, positions)

    def _score_prompts(self, step: Step, hidden: Tensor, result: Result) -> None:
        first_rows = list(accumulate(step.lengths, initial=0))
        for span, targets, top in step.scored:
            rows = hidden[first_rows[span] :][: len(targets)]
            tokens = upload(np.array(targets), self._device)
            for some_rows, their_tokens in zip(rows.split(SCORED_ROWS), tokens.split(SCORED_ROWS), strict=True):
                result.prompt_scores.append((span, top, score(self._network.head(some_rows), their_tokens, top)))


def _restrict(logits: Tensor, allowed: dict[int, NDArray[np.int32]]) -> Tensor:
    rows, words = upload(np.array(list(allowed)), logits.device), upload(np.stack([*allowed.values()]), logits.device)
    bits = words[:, :, None] >> torch.arange(32, dtype=torch.int32, device=logits.device) & 1
    return logits.index_copy(0, rows, logits[rows].masked_fill_(bits.flatten(1)[:, : logits.shape[1]] == 0, -torch.inf))
