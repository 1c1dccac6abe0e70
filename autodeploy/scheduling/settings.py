"""From a deployment's settings to its scheduler, with a notice wherever one setting overrules another."""

import logging
from collections.abc import Callable
from functools import partial

from autodeploy.configs.schema import Config, KvCacheConfig
from autodeploy.core.cache_spec import Pool, SizedPool, StateSpec
from autodeploy.core.lora_request import ADAPTER
from autodeploy.errors import ConfigError
from autodeploy.scheduling.gates import FewValues
from autodeploy.scheduling.hybrid_cache import SnapshotPoints
from autodeploy.scheduling.memory import takes_snapshots
from autodeploy.scheduling.scheduler import Scheduler

log = logging.getLogger("autodeploy")

# The tokens of a scored prompt that about double the time of a decode step.
_SCORED_CHUNK_ON_GPU = 128
_SCORED_CHUNK_ON_CPU = 2
# A CPU takes up to minutes over a full step, for which those that decode would wait, and gains little from its length.
_PREFILL_PER_DECODE_ON_CPU = 16


def check_snapshots(pools: list[Pool], kv: KvCacheConfig) -> None:
    if kv.block_reuse_config.enable_branch_snapshot and not kv.enable_block_reuse:
        raise ConfigError(
            "kv_cache_config.block_reuse_config.enable_branch_snapshot needs block reuse. "
            "Set it to false, or kv_cache_config.enable_block_reuse to true."
        )
    if kv.host_cache_size and not (kv.enable_block_reuse and kv.layout == "paged"):
        raise ConfigError(
            "kv_cache_config.host_cache_size keeps blocks for reuse. "
            "Set it to 0, or kv_cache_config.enable_block_reuse to true and its layout to paged."
        )
    interval = kv.block_reuse_config.snapshot_interval or 0
    block = kv.tokens_per_block
    if interval % block and takes_snapshots(kv) and any(isinstance(pool.spec, StateSpec) for pool in pools):
        raise ConfigError(
            f"kv_cache_config.block_reuse_config.snapshot_interval is {interval}, but a snapshot must end a block of "
            f"{block} tokens. Set it to a multiple of tokens_per_block, such as {interval + -interval % block}."
        )


def schedulers(pools: list[SizedPool], config: Config, on_gpu: bool = True) -> Callable[[], Scheduler]:
    kv = config.kv_cache_config
    recurrent = bool(pools[-1].states)
    if kv.layout == "contiguous" and kv.enable_block_reuse:
        log.warning("Block reuse is off: the contiguous layout has no blocks to share.")
    reuse = takes_snapshots(kv) if recurrent else kv.enable_block_reuse and kv.layout == "paged"
    if recurrent and reuse and not pools[-1].blocks:
        log.warning("Block reuse is off: the cache has no room for a snapshot of the recurrent state.")
        reuse = False
    chunking = _force_chunking(config) if recurrent and reuse else _chosen_chunking(config)
    return partial(
        Scheduler,
        pools,
        max_batch_size=config.max_batch_size,
        max_num_tokens=config.max_num_tokens,
        chunking=chunking,
        reuse_blocks=reuse,
        chunk_unit=kv.tokens_per_block if chunking == "FORCE_CHUNK" else 1,
        snapshots=SnapshotPoints(kv.block_reuse_config.snapshot_interval, kv.block_reuse_config.enable_branch_snapshot),
        gates=(FewValues(ADAPTER, config.max_loras),) if config.uses_lora else (),
        scored_chunk=_SCORED_CHUNK_ON_GPU if on_gpu else _SCORED_CHUNK_ON_CPU,
        prefill_per_decode=None if on_gpu else _PREFILL_PER_DECODE_ON_CPU,
        most_pieces=config.multimodal_config.max_images_per_step,
    )


def _chosen_chunking(config: Config) -> str | None:
    policy = config.scheduler_config.context_chunking_policy
    if config.enable_chunked_prefill:
        return policy or "FIRST_COME_FIRST_SERVED"
    if policy:
        log.warning("context_chunking_policy has no effect while enable_chunked_prefill is false.")
    return None


def _force_chunking(config: Config) -> str:
    """The policy that snapshots need. Warns once, under a key, if that overrides the user."""
    points = config.kv_cache_config.block_reuse_config
    policy = config.scheduler_config.context_chunking_policy
    setting = "enable_block_reuse" if points.snapshot_interval else "block_reuse_config.enable_branch_snapshot"
    if not config.enable_chunked_prefill:
        key = "enables_chunking"
        change = "enable_chunked_prefill is now true, with the policy FORCE_CHUNK"
    elif policy not in (None, "FORCE_CHUNK"):
        key = "replaces_chunking_policy"
        change = f"context_chunking_policy is now FORCE_CHUNK, not {policy}"
    else:
        return "FORCE_CHUNK"
    remedy = f"kv_cache_config.{setting}"
    if points.snapshot_interval and points.enable_branch_snapshot:  # which cannot stay on without reuse
        remedy += " and kv_cache_config.block_reuse_config.enable_branch_snapshot"
    message = (
        "%s, because this model reuses blocks through snapshots of its state. To keep your choice, set %s to false."
    )
    log.warning(message, change, remedy, extra={"key": f"{setting}_{key}"})
    return "FORCE_CHUNK"
