"""Copy a cache's blocks: on the device, and to and from the host memory that this holds."""

import weakref

import torch
from torch import Tensor

from autodeploy.core.cache_spec import SizedPool
from autodeploy.core.step import BlockCopy, host_index
from autodeploy.errors import ConfigError


class BlockCopier:
    def __init__(self, device_blocks: list[Tensor], pools: list[SizedPool]) -> None:
        """Each of `device_blocks` is a pool, with the block as its first axis."""
        self._device_blocks = device_blocks
        # A block lies together over all layers, since many small transfers would waste most of the link's rate.
        self._host_blocks = [
            torch.empty(sized.host_blocks, *blocks.shape[1:], dtype=blocks.dtype)
            for blocks, sized in zip(device_blocks, pools, strict=True)
        ]
        self._streams: list[torch.cuda.Stream] = []  # On a GPU, one saves and one loads: the link carries both at once.
        self._in_flight = False
        if any(sized.host_blocks for sized in pools) and device_blocks[0].is_cuda:
            self._streams = [torch.cuda.Stream(), torch.cuda.Stream()]
            for blocks in self._host_blocks:
                self._pin(blocks)

    def copy(self, copy: BlockCopy) -> None:
        """Make a copy on the current stream."""
        self._block(copy.pool, copy.target).copy_(self._block(copy.pool, copy.source), non_blocking=True)

    def start(self, copies: list[BlockCopy]) -> None:
        """Make copies beside the current stream, once that has run all that it has been given."""
        if not self._streams:
            for copy in copies:
                self.copy(copy)
            return
        self._in_flight = True
        for stream in self._streams:
            stream.wait_stream(torch.cuda.current_stream())
        for stream, loads in zip(self._streams, (True, False), strict=True):
            with torch.cuda.stream(stream):
                for copy in copies:
                    if (host_index(copy.source) is not None) == loads:
                        self.copy(copy)

    def join(self) -> None:
        """Make the current stream wait for the copies that were started."""
        if self._in_flight:
            for stream in self._streams:
                torch.cuda.current_stream().wait_stream(stream)
            self._in_flight = False

    def _block(self, pool: int, block: int) -> Tensor:
        index = host_index(block)
        return self._device_blocks[pool][block] if index is None else self._host_blocks[pool][index]

    def _pin(self, blocks: Tensor) -> None:
        """torch's own pinned memory is rounded up to a power of two, which could take twice what the setting allows."""
        if not blocks.numel():
            return
        if int(torch.cuda.cudart().cudaHostRegister(blocks.data_ptr(), blocks.nbytes, 0)):
            raise ConfigError(
                f"{blocks.nbytes / 2**30:.1f} GiB of host memory cannot be pinned. "
                "Lower kv_cache_config.host_cache_size, or raise the process's limit on locked memory."
            )
        weakref.finalize(self, _unpin, blocks, self._streams).atexit = False


def _unpin(blocks: Tensor, streams: list[torch.cuda.Stream]) -> None:
    torch.cuda.synchronize(streams[0].device)
    torch.cuda.cudart().cudaHostUnregister(blocks.data_ptr())
