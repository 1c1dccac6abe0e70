"""What a scheduler could ever run. It is plain data, so another thread or process can refuse a sequence early."""

from dataclasses import dataclass

from autodeploy.core.cache_spec import SizedPool
from autodeploy.errors import ContextLengthError, RequestError
from autodeploy.scheduling.memory import blocks_needed
from autodeploy.scheduling.sequence import Sequence


@dataclass(frozen=True)
class Capacity:
    pools: tuple[SizedPool, ...]  # These are the pools that hold tokens, so not a recurrent one.
    max_num_tokens: int
    chunked: bool

    def check(self, sequence: Sequence) -> None:
        prompt = sequence.prompt_len
        if not prompt:
            raise RequestError("The prompt is empty. Give at least one token.")
        if sequence.max_len <= prompt:
            raise RequestError(
                f"A prompt of {prompt} tokens leaves no room for output within {sequence.max_len} tokens. "
                "Shorten the prompt, or raise max_tokens or max_seq_len."
            )
        if not self.chunked and prompt > self.max_num_tokens:
            raise RequestError(
                f"A prompt of {prompt} tokens does not fit in one step of {self.max_num_tokens}. "
                "Set enable_chunked_prefill to true, or raise max_num_tokens."
            )
        longest = max((end - start for start, end, whole in sequence.pieces if whole), default=0)
        if longest > self.max_num_tokens:
            raise RequestError(
                f"An image's {longest} tokens see each other, so they must fit in one step of {self.max_num_tokens}. "
                "Raise max_num_tokens."
            )
        cached = sequence.max_len - 1  # The last token is never computed.
        for sized in self.pools:
            size = sized.tokens_per_block
            needed = blocks_needed(sized.pool.spec, size, cached, self.max_num_tokens)
            if needed > sized.blocks:
                raise ContextLengthError(
                    f"A prompt of {prompt} tokens and up to {sequence.max_len - prompt} more needs room for "
                    f"{needed * size} tokens in a KV pool of {sized.blocks * size}. Shorten the prompt, lower "
                    "max_tokens, or raise kv_cache_config.max_tokens or kv_cache_config.free_gpu_memory_fraction.",
                    tokens=sequence.max_len,
                    limit=sized.blocks * size,
                )
