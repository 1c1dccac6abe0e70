"""The graph rewrites. Importing one registers it; configs/default.yaml gives their order."""

from autodeploy.transforms import (  # noqa: F401
    addmm_to_linear,
    cache_latent_attention,
    fuse_activations,
    fuse_experts,
    fuse_latent_rope,
    fuse_linears,
    fuse_norms,
    fuse_recurrent,
    fuse_residuals,
    fuse_rope,
    fuse_routing,
    gather_logits,
    group_kv_pools,
    insert_cached_attention,
    insert_cached_state,
    keep_packed,
    keep_tables_on_host,
    merge_linears,
    normalize_sliding_window,
    pack_cpu_weights,
    pack_experts,
    quantize_fp8,
    replace_top_k,
    share_attention_plans,
    sparsify_experts,
    tabulate_positions,
    unify_spellings,
)
from autodeploy.transforms.generate import generate_kernels  # noqa: F401
from autodeploy.transforms.lora import apply_lora  # noqa: F401
from autodeploy.transforms.shard import shard  # noqa: F401
