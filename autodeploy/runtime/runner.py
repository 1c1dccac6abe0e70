"""Run steps on the device. Nothing here waits for it, so the host can prepare one step while another runs."""

from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from autodeploy.configs.schema import Config
from autodeploy.core.sampling_params import SamplingParams
from autodeploy.core.step import PENDING, Step
from autodeploy.runtime.batch import BatchLayout, Shape, mixed_shape
from autodeploy.runtime.buckets import Buckets, powers_of_two
from autodeploy.runtime.cuda_graphs import CudaGraphs
from autodeploy.runtime.inputs import GraphInputs
from autodeploy.runtime.logprobs import score
from autodeploy.runtime.named_logprobs import score_named
from autodeploy.runtime.network import Network
from autodeploy.runtime.results import Arriving
from autodeploy.runtime.sampler import Sampler
from autodeploy.runtime.transfer import staged, upload

SCORED_ROWS = 256  # Prompts are scored this many rows at a time, since all of their logits could take gigabytes.

Masks = dict[int, NDArray[np.int32]]  # Mask i has a bit set for each token that the i-th sampled span may take.


class Runner:
    def __init__(
        self, network: Network, inputs: GraphInputs, buckets: Buckets, config: Config, device: torch.device
    ) -> None:
        batch_size = config.max_batch_size
        self._network = network
        self._inputs = inputs
        self._buckets = buckets
        self._device = device
        self._sampler = Sampler(batch_size, network.vocab_size, device)
        self._graphs = CudaGraphs()
        self._layout = BatchLayout(batch_size)
        self._row_counts = powers_of_two(batch_size)
        self._largest = mixed_shape(config.max_num_tokens, batch_size)
        self._scored: list[SamplingParams | None] = [None] * batch_size  # for each slot that asks for `logprobs`
        self._arriving = Arriving()
        self._logits = torch.empty(0)  # These are the latest step's.
        # A CUDA graph reads and writes fixed addresses: these two.
        self._batch = torch.zeros(self._layout.size(self._largest), dtype=torch.int32, device=device)
        self._rows = network.hidden_row.new_zeros(batch_size, *network.hidden_row.shape, device=device)

    @torch.inference_mode()
    def warm_up(self, shapes: list[Shape]) -> None:
        """Run `shapes`, which between them need every kernel, and capture the graphs. All of it is padding."""
        for shape in shapes:
            self._upload(Step(), shape)
            self._body(shape)
            if self._drops_rows_early(shape):
                self._hidden(shape)  # A step that scores its prompts keeps every row.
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
    def forward(self, step: Step) -> None:
        """Launch the step as far as its logits. `sample` must follow before the next step."""
        self._arriving = Arriving()
        self._inputs.prepare(self._with_rows(step))
        if step.slots:
            self._launch(step)
        # Only sampling needs these, so the device need not wait for them.
        self._sampler.admit(step.admitted)
        for admission in step.admitted:
            self._scored[admission.slot] = None if admission.params.logprobs is None else admission.params

    @torch.inference_mode()
    def sample(self, step: Step, masks: Masks | None = None) -> Arriving:
        """Launch the rest of the step."""
        arriving = self._arriving
        if step.sampled:
            tokens = self._draw(step, masks)
            arriving.tokens = tokens.to("cpu", non_blocking=True)
            asked = [self._scored[step.slots[span]] for span in step.sampled]
            if any(asked):
                self._score_samples(tokens, asked)
        if self._device.type == "cuda":
            arriving.done = torch.cuda.current_stream().record_event()
        return arriving

    def _with_rows(self, step: Step) -> Step:
        """The step with the lengths that its spans take up in the batch, by which providers lay out their rows."""
        return step

    def _launch(self, step: Step) -> None:
        shape = self._buckets.shape(step)
        self._upload(step, shape)
        if step.scored:
            self._score_prompts(step, self._hidden(shape))
        else:
            self._graphs.run(self._body, shape)

    def _draw(self, step: Step, masks: Masks | None) -> Tensor:
        """The tokens, [sampled spans, most tokens of a span]."""
        count = len(step.sampled)
        if masks:
            self._logits, tokens = self._head(count, masks)
        else:
            self._logits, tokens = self._graphs.run(self._head, self._padded(count))
        return tokens[:count, None]

    def _drawn_logits(self) -> Tensor:
        """They start with a row for each of the tokens that `_draw` has just given."""
        return self._logits

    def _score_samples(self, tokens: Tensor, asked: list[SamplingParams | None]) -> None:
        arriving = self._arriving
        logits = self._drawn_logits()[: tokens.numel()]
        arriving.tops = [(params.logprobs or 0) if params else 0 for params in asked]
        arriving.scores = score(logits, tokens.flatten(), max(arriving.tops))
        by_span = logits.unflatten(0, tokens.shape)
        for span, params in enumerate(asked):
            if params and params.logprob_token_ids:
                arriving.named_scores[span] = score_named(by_span[span], params.logprob_token_ids)

    def _padded(self, count: int) -> int:
        return next(size for size in self._row_counts if size >= count) if self._graphs else count

    def _upload(self, step: Step, shape: Shape) -> None:
        array = self._layout.pack(step, shape)
        self._batch[: len(array)].copy_(staged(array, self._device), non_blocking=True)

    def _batch_views(self, shape: Shape) -> dict[str, Tensor]:
        batch = self._layout.views(self._batch, shape)
        latest = self._sampler.last_tokens.index_select(0, batch["slots"])
        batch["tokens"] = torch.where(batch["tokens"] == PENDING, latest, batch["tokens"])
        return batch

    def _hidden(self, shape: Shape) -> Tensor:
        """Run the body, leave the sampled rows in `_rows`, and return all rows."""
        batch = self._batch_views(shape)
        hidden = self._run_body(batch)
        torch.index_select(hidden, 0, batch["logit_rows"], out=self._rows[: shape.rows])
        return hidden

    def _run_body(self, batch: dict[str, Tensor]) -> Tensor:
        return self._network.body(self._inputs.inputs(batch))

    def _body(self, shape: Shape) -> None:
        """Leave the sampled rows in `_rows`. None are returned, or each graph would keep its own for good."""
        if self._drops_rows_early(shape):
            batch = self._batch_views(shape)
            self._rows[: shape.rows] = self._network.body(self._inputs.inputs(batch), batch["logit_rows"])
        else:
            self._hidden(shape)

    def _drops_rows_early(self, shape: Shape) -> bool:
        """Whether so few rows are sampled that picking them before the body's tail saves more than it costs."""
        return shape.tokens >= 4 * shape.rows

    def _head(self, count: int, masks: Masks | None = None) -> tuple[Tensor, Tensor]:
        """The raw logits and the tokens of the first `count` sampled rows."""
        batch = self._layout.views(self._batch, self._largest)
        logits = self._network.head(self._rows[:count])
        candidates = _restrict(logits, masks) if masks else logits
        slots = batch["sampled_slots"][:count]
        positions = batch["sampled_positions"][:count]
        return logits, self._sampler.sample(candidates, slots, positions)

    def _score_prompts(self, step: Step, hidden: Tensor) -> None:
        first_rows = list(accumulate(step.lengths, initial=0))
        for span, targets, top in step.scored:
            rows = hidden[first_rows[span] :][: len(targets)]
            tokens = upload(np.array(targets), self._device)
            for some_rows, their_tokens in zip(rows.split(SCORED_ROWS), tokens.split(SCORED_ROWS), strict=True):
                scores = score(self._network.head(some_rows), their_tokens, top)
                self._arriving.prompt_scores.append((span, scores))


def forbidden_tokens(masks: Masks, vocab_size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The rows that have a mask, and for each of them a row that is true for the tokens that it forbids."""
    rows = upload(np.array(list(masks)), device)
    # A grammar's mask also has the tokens that only the tokenizer knows.
    words = upload(np.stack([mask[: -(-vocab_size // 32)] for mask in masks.values()]), device)
    bits = words[:, :, None] >> torch.arange(32, dtype=torch.int32, device=device) & 1
    return rows, bits.flatten(1)[:, :vocab_size] == 0


def _restrict(logits: Tensor, masks: Masks) -> Tensor:
    rows, forbidden = forbidden_tokens(masks, logits.shape[1], logits.device)
    return logits.index_copy(0, rows, logits[rows].masked_fill_(forbidden, -torch.inf))
