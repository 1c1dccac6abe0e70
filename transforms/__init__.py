"""The graph rewrites. Importing one registers it; configs/default.yaml gives their order."""

from autodeploy.transforms import (  # noqa: F401
    gather_logits,
    group_kv_pools,
    insert_cached_attention,
    normalize_sliding_window,
)
