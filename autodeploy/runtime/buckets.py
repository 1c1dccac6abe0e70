"""Which shapes are captured as CUDA graphs, and which of them a step is padded to."""

from bisect import bisect_left

from autodeploy.configs.schema import CudaGraphConfig
from autodeploy.core.step import Step
from autodeploy.errors import ConfigError
from autodeploy.runtime.batch import Shape, decode_shape, mixed_shape

# Past this, all but small models keep the GPU busy for longer than their launches take, and padding would only cost.
_LARGEST_MIXED_GRAPH = 2048


class Buckets:
    def __init__(self, config: CudaGraphConfig | None, max_batch_size: int, max_num_tokens: int) -> None:
        self._max_batch_size = min(max_batch_size, max_num_tokens)
        self._pad = bool(config and config.enable_padding)
        self.batch_sizes: list[int] = []
        self.num_tokens: list[int] = []
        if config:
            check_sizes("batch_sizes", config.batch_sizes, self._max_batch_size, "max_batch_size and max_num_tokens")
            check_sizes("num_tokens", config.num_tokens, max_num_tokens, "max_num_tokens")
            self.batch_sizes = sorted(set(config.batch_sizes or ladder(1, config.largest_batch(self._max_batch_size))))
            self.num_tokens = sorted(set(config.num_tokens or ladder(16, min(max_num_tokens, _LARGEST_MIXED_GRAPH))))

    def shapes(self) -> list[Shape]:
        mixed = [mixed_shape(tokens, self._max_batch_size) for tokens in self.num_tokens]
        return mixed + [decode_shape(size) for size in self.batch_sizes]

    def shape(self, step: Step) -> Shape:
        """The smallest captured shape that holds the step, or else one of just its size."""
        tokens = len(step.tokens)
        decoding = tokens == len(step.slots)
        sizes = self.batch_sizes if decoding else self.num_tokens
        if self._pad and (index := bisect_left(sizes, tokens)) < len(sizes):
            tokens = sizes[index]
        return decode_shape(tokens) if decoding else mixed_shape(tokens, self._max_batch_size)


def ladder(first: int, last: int) -> list[int]:
    """Sizes that double up to 16 and then come four to an octave, so padding adds at most a quarter past 32."""
    sizes = []
    size = first
    while size < last:
        sizes.append(size)
        if size < 16:
            size *= 2
        else:
            octave = 1 << (size.bit_length() - 1)
            size += max(8, octave // 4)
    return [*sizes, last]


def powers_of_two(last: int) -> list[int]:
    """1, 2, 4 and so on, ending with `last` itself."""
    return [1 << power for power in range((last - 1).bit_length())] + [last]


def check_sizes(name: str, sizes: list[int] | None, limit: int, limited_by: str) -> None:
    if sizes and max(sizes) > limit:
        raise ConfigError(
            f"cuda_graph_config.{name} has {max(sizes)}, but no step can exceed {limit}. "
            f"Remove it, or raise {limited_by}."
        )
