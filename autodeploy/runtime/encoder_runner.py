"""Run whole sequences through a network, packed, and pool their hidden states.

The graph is the one that the transforms make for generation. Its caches are all one scratch buffer, which each
layer writes and reads at once, so nothing is kept from one layer or batch to the next.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from autodeploy.runtime.cuda_graphs import CudaGraphs
from autodeploy.runtime.encoder_batch import DUMMY, Bucket, Tokens, choose_bucket, exact_bucket, pack, pad_batch
from autodeploy.runtime.transfer import staged, upload
from autodeploy.transforms.program import Program

_TOKENS_PER_BLOCK = 32

Head = Callable[[Tensor], Tensor] | None


class EncoderRunner:
    """`hidden_states` runs the graph on its named inputs. CUDA graphs hold all of the usual pooling and head."""

    def __init__(
        self,
        hidden_states: Callable[[dict[str, Any]], Tensor],
        program: Program,
        usual: tuple[str, Head],
        captured: list[Bucket],
        pad: bool,
    ) -> None:
        self._hidden_states = hidden_states
        self._program = program
        self._usual = usual
        self._captured = captured
        self._pad = pad
        self._graphs = CudaGraphs()
        if captured:
            self._capture()

    @torch.inference_mode()
    def _capture(self) -> None:
        # A CUDA graph reads and writes fixed addresses: these two.
        size = max(len(pack(pad_batch([], bucket), bucket, _TOKENS_PER_BLOCK)) for bucket in self._captured)
        self._batch = torch.zeros(size, dtype=torch.int32, device=self._program.device)
        example = self.run_eagerly([DUMMY], Bucket(1, 1, 1), *self._usual)
        self._results = example.new_empty(max(bucket.batch_size for bucket in self._captured), example.shape[1])
        for bucket in reversed(self._captured):
            self._upload([], bucket)
            self._graphs.capture(self._usual_pass, bucket)

    @torch.inference_mode()
    def run(self, batch: list[Tokens], pooling: str, head: Head) -> Tensor:
        """A float32 row for each request, or for each token with pooling "none", on its way to the host."""
        bucket = choose_bucket(batch, self._captured, self._pad) if (pooling, head) == self._usual else None
        results = self.replay(batch, bucket) if bucket else self.run_eagerly(batch, exact_bucket(batch), pooling, head)
        return results.to("cpu", non_blocking=True)

    def replay(self, batch: list[Tokens], bucket: Bucket) -> Tensor:
        self._upload(batch, bucket)
        self._graphs.run(self._usual_pass, bucket)
        return self._results[: len(batch)]

    def run_eagerly(self, batch: list[Tokens], bucket: Bucket, pooling: str, head: Head) -> Tensor:
        array = pack(pad_batch(batch, bucket), bucket, _TOKENS_PER_BLOCK)
        return self._forward(upload(array, self._program.device), bucket, pooling, head)

    def _upload(self, batch: list[Tokens], bucket: Bucket) -> None:
        array = pack(pad_batch(batch, bucket), bucket, _TOKENS_PER_BLOCK)
        self._batch[: len(array)].copy_(staged(array, self._program.device), non_blocking=True)

    def _usual_pass(self, bucket: Bucket) -> None:
        self._results[: bucket.batch_size] = self._forward(self._batch, bucket, *self._usual)

    def _forward(self, array: Tensor, bucket: Bucket, pooling: str, head: Head) -> Tensor:
        num_tokens, batch_size, _ = bucket
        sizes = [4 * batch_size, batch_size + 1, *[num_tokens] * 4]
        spans, first_blocks, *rows = array[: sum(sizes)].split(sizes)
        spans = spans.view(batch_size, 4)
        inputs: dict[str, Any] = dict(zip(("tokens", "token_types", "positions", "slots"), rows, strict=True))
        inputs |= {"decodes": spans[:0], "prefills": spans}
        hidden = self._hidden_states(inputs | self._scratch(first_blocks, bucket))
        pooled = _pool(hidden, pooling, spans, inputs["slots"]).float()
        return head(pooled).float() if head else pooled

    def _scratch(self, first_blocks: Tensor, bucket: Bucket) -> dict[str, Tensor]:
        program = self._program
        device = first_blocks.device
        columns = torch.arange(-(-bucket.seq_len // _TOKENS_PER_BLOCK), dtype=torch.int32, device=device)
        blocks = 1 + bucket.batch_size + bucket.num_tokens // _TOKENS_PER_BLOCK
        shapes = {name: spec.shape(blocks, _TOKENS_PER_BLOCK) for name, spec in program.caches.items()}
        buffers = {shape: torch.empty(shape, dtype=program.dtype, device=device) for shape in set(shapes.values())}
        tables = dict.fromkeys(program.tables, first_blocks[:, None] + columns)
        return tables | {name: buffers[shape] for name, shape in shapes.items()}


def _pool(hidden: Tensor, pooling: str, spans: Tensor, slots: Tensor) -> Tensor:
    starts = spans[:, 1]
    lengths = spans[:, 2]
    if pooling == "mean":
        # Rows that belong to no request may hold NaN. They add up in a row of their own.
        # A GPU adds in no fixed order, which in float32 would show in the last bit.
        sums = hidden.new_zeros(len(spans) + 1, hidden.shape[1], dtype=torch.float64)
        return sums.index_add_(0, slots, hidden.double())[:-1] / lengths[:, None]
    if pooling == "none":
        return hidden
    return hidden.index_select(0, starts.contiguous() if pooling == "cls" else starts + lengths - 1)
