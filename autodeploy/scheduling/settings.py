"""From a deployment's settings to its scheduler, with a notice wherever one setting overrules another."""

import logging
from collections.abc import Callable
from functools import partial

from autodeploy.cache_spec import SizedPool
from autodeploy.configs.schema import Config
from autodeploy.scheduling.scheduler import Scheduler

log = logging.getLogger("autodeploy")


def schedulers(pools: list[SizedPool], config: Config) -> Callable[[], Scheduler]:
    kv, policy = config.kv_cache_config, config.scheduler_config.context_chunking_policy
    if kv.layout == "contiguous" and kv.enable_block_reuse:
        log.warning("Block reuse is off: the contiguous layout has no blocks to share.")
    if policy and not config.enable_chunked_prefill:
        log.warning("context_chunking_policy has no effect while enable_chunked_prefill is false.")
    return partial(
        Scheduler,
        pools,
        max_batch_size=config.max_batch_size,
        max_num_tokens=config.max_num_tokens,
        chunking=(policy or "FIRST_COME_FIRST_SERVED") if config.enable_chunked_prefill else None,
        reuse_blocks=kv.enable_block_reuse and kv.layout == "paged",
    )
