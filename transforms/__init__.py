"""The graph rewrites. Importing one registers it; configs/default.yaml gives their order."""

from autodeploy.transforms import (  # noqa: F401
    addmm_to_linear,
    cache_latent_attention,
    fuse_activations,
    fuse_linears,
    fuse_norms,
    fuse_residuals,
    fuse_rope,
    gather_logits,
    group_kv_pools,
    insert_cached_attention,
    insert_cached_state,
    merge_linears,
    normalize_sliding_window,
    pack_cpu_weights,
    tabulate_positions,
)
