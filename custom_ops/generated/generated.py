"""The op that runs a chain of small ops as one generated kernel."""

import ctypes

from torch import Tensor

from autodeploy.custom_ops.generated.chain import read_chain
from autodeploy.custom_ops.generated.section import reads_vectors
from autodeploy.custom_ops.generated.source import write_kernel
from autodeploy.custom_ops.launch.kernel import Kernel
from autodeploy.custom_ops.launch.library import cuda, fake, op
from autodeploy.custom_ops.launch.vectors import dense_weight


@op()
def generated(inputs: list[Tensor], chain: str) -> list[Tensor]:
    """The outputs of the Chain whose text is `chain`."""
    return read_chain(chain).reference(inputs)


@fake(generated)
def _empty_outputs(inputs: list[Tensor], chain: str) -> list[Tensor]:
    parsed = read_chain(chain)
    tokens = parsed.count_tokens(inputs)
    return [inputs[0].new_empty(port.full_shape(tokens), dtype=port.dtype) for port in parsed.outputs]


@cuda(generated)
def _(inputs: list[Tensor], chain: str) -> list[Tensor]:
    parsed = read_chain(chain)
    outputs = _empty_outputs(inputs, chain)
    if tokens := parsed.count_tokens(inputs):
        source = write_kernel(chain)
        bfloat16 = parsed.half_dtype_name == "bfloat16"
        variant = Kernel("generated", (("BF16", bfloat16),), source.text)
        # Views are part of the chain, so its inputs are other ops' own results, and these hardly ever need a copy.
        dense = [
            tensor if tensor.is_contiguous() and not reads_vectors(port) else dense_weight(tensor)
            for port, tensor in zip(parsed.inputs, inputs, strict=True)
        ]
        variant.launch((tokens * source.blocks,), source.threads, *outputs, *dense, ctypes.c_int64(tokens))
    return outputs
