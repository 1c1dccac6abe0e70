"""Three sequences of random tokens: packed whole, and as the scheduler would serve them."""

from array import array
from dataclasses import replace
from itertools import accumulate, chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autodeploy.core.cache_spec import SizedPool
from autodeploy.core.sampling_params import SamplingParams
from autodeploy.core.step import Step
from autodeploy.runtime.batch import BatchLayout
from autodeploy.runtime.buckets import Buckets
from autodeploy.scheduling.memory import size_pools
from autodeploy.scheduling.scheduler import Scheduler
from autodeploy.scheduling.sequence import Sequence
from autodeploy.transforms.program import Program

_DECODES = 3  # tokens at the end of each sequence
_SEQUENCES = 3


class Served(NamedTuple):
    step: Step
    rows: Tensor  # of the whole sample, in the step's order
    inputs: dict[str, Any]


class Sample:
    def __init__(self, program: Program, longest: int, vocab_size: int, generates: bool) -> None:
        self._device = program.device
        self._decodes = _DECODES if generates else 0
        # The first has a prompt of one token. A sequence's last position is never computed.
        lengths = [max(1, min(length, program.max_seq_len - 1)) for length in (_DECODES + 1, longest, 19)]
        generator = torch.Generator().manual_seed(0)
        self._sequences = [torch.randint(vocab_size, (length,), generator=generator).tolist() for length in lengths]
        self._first_rows = list(accumulate(lengths, initial=0))
        self.tokens = sum(lengths)
        self.size = _SEQUENCES
        spans = list(range(_SEQUENCES))
        self.step = Step(spans, [0] * _SEQUENCES, lengths, [*chain(*self._sequences)], spans)
        self.inputs = self._inputs(self.step)

    def serve(self, program: Program) -> tuple[list[SizedPool], list[Served]]:
        """Small pools, and the steps that take the sample through them: chunked prefill, mixed steps, then decode."""
        chunk = self.tokens // 2 + _SEQUENCES if self._decodes else self.tokens
        kv = program.kv_cache_config
        longest = max(map(len, self._sequences)) + 1 if kv.layout == "paged" else program.max_seq_len
        kv = kv.model_copy(update={"max_tokens": longest, "enable_block_reuse": False})
        limits = {"max_num_tokens": chunk, "max_batch_size": _SEQUENCES}
        pools = [
            replace(sized, blocks=sized.blocks + _SEQUENCES - 1)  # the short sequences run beside the long one
            for sized in size_pools(program.pools, None, kv, max_seq_len=longest, **limits)
        ]
        chunking = "FIRST_COME_FIRST_SERVED" if self._decodes else None
        scheduler = Scheduler(pools, chunking=chunking, reuse_blocks=False, **limits)  # type: ignore[arg-type]
        for index, tokens in enumerate(self._sequences):
            prompt = tokens[: max(1, len(tokens) - self._decodes)]
            scheduler.add(Sequence(index, array("I", prompt), SamplingParams(), len(tokens) + 1))
        served = []
        while step := scheduler.schedule():
            sequences = scheduler.spans(step)
            firsts = [self._first_rows[each.id] + start for each, start in zip(sequences, step.starts, strict=True)]
            rows = torch.cat([first + torch.arange(count) for first, count in zip(firsts, step.lengths, strict=True)])
            served.append(Served(step, rows.to(self._device), self._inputs(step)))
            sampled = [sequences[span] for span in step.sampled]
            scheduler.commit(step, [[[*self._sequences[each.id], 0][len(each.tokens)]] for each in sampled])
        return pools, served

    def _inputs(self, step: Step) -> dict[str, Any]:
        layout = BatchLayout(_SEQUENCES)
        shape = Buckets(None, _SEQUENCES, self.tokens).shape(step)
        batch = layout.views(torch.from_numpy(layout.pack(step, shape)).to(self._device), shape)
        return {**batch, "token_types": torch.zeros_like(batch["tokens"])}
