import triton
import triton.language as tl


@triton.jit
def fill(target, size):
    offsets = tl.arange(0, 64)
    tl.store(target + offsets, 1.0, mask=offsets < size)
