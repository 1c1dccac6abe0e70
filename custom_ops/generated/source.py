"""Write a chain as one CUDA kernel, in which each of a token's blocks runs one section."""

from functools import cache
from textwrap import indent
from typing import NamedTuple

from autodeploy.custom_ops.generated.chain import Chain, read_chain
from autodeploy.custom_ops.generated.layout import Section, divide, layouts
from autodeploy.custom_ops.generated.section import STORED_TYPES, RowElsewhereError, SectionWriter

_KERNEL = """\
#include "generated/generated.cuh"

extern "C" __global__ void __launch_bounds__({threads}) generated({parameters}, i64 tokens) {{
  const i64 token = blockIdx.x / {blocks};
{sections}}}
"""

# Warps that a section does not need end at once. Its barriers do not wait for those.
_SECTION = """\
  if (const int block = int(blockIdx.x % {blocks}) - {first_block}; 0 <= block && block < {section.blocks}) {{
    if (threadIdx.x >= {section.threads}) return;
{code}
  }}
"""


class KernelSource(NamedTuple):
    text: str
    threads: int
    blocks: int  # for each token


@cache
def write_kernel(chain_text: str) -> KernelSource:
    chain = read_chain(chain_text)
    groups = divide(chain)
    # All blocks of a kernel have one size, so the other sections make use of the largest one's.
    largest = max(layouts(chain, outputs)[0].threads for outputs in groups)
    written = [_write_section(chain, layouts(chain, outputs, largest)) for outputs in groups]
    threads = max(section.threads for section, _ in written)
    blocks = sum(section.blocks for section, _ in written)

    sections = ""
    first_block = 0
    for section, code in written:
        sections += _SECTION.format(blocks=blocks, first_block=first_block, section=section, code=indent(code, "    "))
        first_block += section.blocks
    parameters = [f"{STORED_TYPES[port.dtype_name]}* out{i}" for i, port in enumerate(chain.outputs)]
    parameters += [f"const {STORED_TYPES[port.dtype_name]}* in{i}" for i, port in enumerate(chain.inputs)]
    text = _KERNEL.format(threads=threads, blocks=blocks, parameters=", ".join(parameters), sections=sections)
    return KernelSource(text, threads, blocks)


def _write_section(chain: Chain, choices: list[Section]) -> tuple[Section, str]:
    try:
        return choices[0], SectionWriter(chain, choices[0]).code()
    except RowElsewhereError:
        return _write_section(chain, choices[1:])
