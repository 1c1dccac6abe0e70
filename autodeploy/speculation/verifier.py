"""A runner that also runs rounds: draft, verify and accept, in one CUDA graph and with no word from the host.

The sampler's noise depends only on seed, position and token. So each position is sampled as usual, and a draft stands
exactly if it equals that sample. Speculation then changes the speed and, up to rounding, nothing else.
"""

from dataclasses import replace

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from autodeploy.configs.schema import Config
from autodeploy.core.step import PENDING, Step
from autodeploy.custom_ops.speculation.judge_drafts import NO_RATE, judge_drafts
from autodeploy.runtime.batch import Shape
from autodeploy.runtime.buckets import Buckets
from autodeploy.runtime.inputs import GraphInputs
from autodeploy.runtime.network import Network
from autodeploy.runtime.results import NO_TOKEN
from autodeploy.runtime.runner import Masks, Runner, forbidden_tokens
from autodeploy.runtime.transfer import staged
from autodeploy.speculation.drafter import Batch, Drafter, Round
from autodeploy.speculation.rewind import StateRewind
from autodeploy.speculation.rounds import RoundShape, RoundSizes

_ON_DEVICE = -1  # In place of a start, this says that the round before has left the true one on the device.


class Verifier(Runner):
    """The host may be one step ahead, as the engine is, but no more."""

    def __init__(
        self,
        network: Network,
        inputs: GraphInputs,
        buckets: Buckets,
        config: Config,
        device: torch.device,
        *,
        drafter: Drafter,
        sizes: RoundSizes,
        rewind: StateRewind | None,
    ) -> None:
        super().__init__(network, inputs, buckets, config, device)
        assert config.speculative_config
        self._drafter = drafter
        self._sizes = sizes
        self._rewind = rewind
        self._padding_slot = config.max_batch_size
        self._is_split = config.world_size > 1
        self._synthetic_rates = config.speculative_config.synthetic_acceptance_rates or []
        self._round_shape: RoundShape | None = None  # It is set from a round's launch until the next step's.
        self._masked = False
        self._offsets = torch.arange(1 + sizes.most_drafts, dtype=torch.int32, device=device)[:, None]
        # A round's graph reads and writes these fixed addresses.
        self._spans = torch.zeros(3, sizes.most_sequences, dtype=torch.int32, device=device)  # slot, start, drafts
        self._next_starts = torch.zeros(config.max_batch_size + 1, dtype=torch.int32, device=device)
        self._forbidden = torch.zeros(sizes.most_sequences, network.vocab_size, dtype=torch.bool, device=device)
        self._round_rows = network.hidden_row.new_zeros(sizes.most_rows, *network.hidden_row.shape, device=device)

    @torch.inference_mode()
    def warm_up(self, shapes: list[Shape]) -> None:
        super().warm_up(shapes)
        self._upload_round(Step())
        for shape in sorted(self._sizes.shapes(), key=lambda shape: shape.rows, reverse=True):
            if self._buckets.shapes():
                self._graphs.capture(self._round, shape)
            else:
                self._round(shape)
        torch.cuda.synchronize(self._device)

    def _shape_of(self, step: Step) -> RoundShape | None:
        return self._sizes.shape(len(step.slots), max(step.drafts.values())) if step.drafts else None

    def _with_rows(self, step: Step) -> Step:
        """A round is a rectangle, so a span with fewer drafts is followed by padding."""
        shape = self._shape_of(step)
        return replace(step, lengths=[1 + shape.drafts] * len(step.slots)) if shape else step

    def _launch(self, step: Step) -> None:
        """A round is only prepared here, and launched with its masks, by `_draw`."""
        self._drafter.admit(step.admitted)
        if shape := self._shape_of(step):
            self._upload_round(step)
        else:
            super()._launch(step)
        self._round_shape = shape

    def _draw(self, step: Step, masks: Masks | None) -> Tensor:
        if self._round_shape is None:
            return super()._draw(step, masks)
        if self._masked:
            self._forbidden.zero_()
        if masks:
            rows, forbidden = forbidden_tokens(masks, self._network.vocab_size, self._device)
            self._forbidden.index_copy_(0, rows, forbidden)
        self._masked = bool(masks)
        return self._graphs.run(self._round, self._round_shape)[: len(step.slots)]

    def _drawn_logits(self) -> Tensor:
        if self._round_shape is None:
            return super()._drawn_logits()
        # The head runs a second time, because graphs that each kept their logits would hold gigabytes between them.
        return self._network.head(self._round_rows[: self._round_shape.rows])

    def _upload(self, step: Step, shape: Shape) -> None:
        """After a round, put in the true positions of the spans whose tokens are still on the device."""
        super()._upload(step, shape)
        if self._round_shape is None:
            return
        batch = self._layout.views(self._batch, shape)
        positions = batch["positions"]
        true_positions = self._next_starts.index_select(0, batch["slots"])
        positions.copy_(torch.where(batch["tokens"] == PENDING, true_positions, positions))
        decodes = step.lengths.count(1)  # They are the first spans, and take the first rows.
        batch["decodes"][:decodes, 3] = positions[:decodes] + 1
        sampled = len(step.sampled)
        batch["sampled_positions"][:sampled] = positions.index_select(0, batch["logit_rows"][:sampled])

    def _drops_rows_early(self, shape: Shape) -> bool:
        return False  # The drafter follows every token, in `_run_body`.

    def _run_body(self, batch: Batch) -> Tensor:
        hidden, *taps = self._network.outputs(self._inputs.inputs(batch))
        self._drafter.follow(batch, taps)
        return hidden

    def _upload_round(self, step: Step) -> None:
        spans = np.empty((3, self._sizes.most_sequences), np.int32)
        spans[:] = [[self._padding_slot], [0], [-1]]
        count = len(step.slots)
        spans[0, :count] = step.slots
        spans[1, :count] = step.starts
        spans[2, :count] = np.array(step.lengths, np.int32) - 1
        if self._round_shape is not None and count:
            first_rows = np.cumsum([0, *step.lengths[:-1]])
            spans[1, :count][np.array(step.tokens)[first_rows] == PENDING] = _ON_DEVICE
        self._spans.copy_(staged(spans, self._device), non_blocking=True)

    def _round(self, shape: RoundShape) -> Tensor:
        """The tokens that each sequence gains, followed by NO_TOKEN."""
        slots, starts, counts = self._spans[:, : shape.sequences]
        starts = torch.where(starts == _ON_DEVICE, self._next_starts.index_select(0, slots), starts)
        latest = self._sampler.last_tokens.index_select(0, slots)
        positions = starts + self._offsets[: 1 + shape.drafts]
        current = Round(slots, positions, counts, latest, self._padding_slot)

        drafts = self._drafter.propose(current, self._sampler.guess)
        if self._is_split:
            dist.broadcast(drafts, 0)  # Ranks that verified different drafts would add up unrelated values.
        tokens = torch.cat([latest[:, None], drafts], dim=1)

        batch = current.batch(tokens, 0, counts, as_prefills=self._rewind is not None)
        if self._rewind:
            self._rewind.save(current)
        hidden, *taps = self._network.outputs(self._inputs.inputs(batch))
        rows = self._round_rows[: shape.rows].copy_(hidden)
        gained, accepted = self._accept(current, tokens, self._network.head(rows).unflatten(0, tokens.shape))

        self._next_starts[slots] = starts + accepted + 1
        if self._rewind:
            self._rewind.replay(batch, current.batch(tokens, 0, accepted, as_prefills=True))
        self._drafter.settle(current, tokens, taps, accepted)
        return gained

    def _accept(self, current: Round, tokens: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The tokens that each sequence gains, and how many of them are drafts.

        One column is sampled after another, and a sequence whose draft differed goes on in the padding slot. So the
        sampler sees only tokens that stand, in their order, and penalties need no rewinding.
        """
        gained = torch.empty_like(tokens)
        accepted = torch.empty_like(current.slots)
        live_slots = current.slots
        for column, positions in enumerate(current.positions):
            own = logits[:, column]
            if column == 0:  # A sequence with a mask has no drafts.
                own = own.masked_fill(self._forbidden[: len(own)], -torch.inf)
            samples = self._sampler.sample(own, live_slots, positions)
            rate = self._synthetic_rates[column] if column < len(self._synthetic_rates) else NO_RATE
            sequences = live_slots, tokens, current.starts, current.counts
            live_slots = judge_drafts(samples, *sequences, gained, accepted, column, self._padding_slot, NO_TOKEN, rate)
        return gained, accepted
