# The first layer of every deployment's settings. docs/settings.md says what each one means.
dtype: auto
device: auto
max_seq_len: null
max_batch_size: 256
max_num_tokens: 8192
enable_chunked_prefill: true
load_format: auto
skip_tokenizer_init: false
revision: null
trust_remote_code: false
model_kwargs: {}
quantization: null
world_size: 1
kv_cache_config:
  layout: paged
  dtype: auto
  tokens_per_block: 32
  free_gpu_memory_fraction: 0.9
  max_tokens: null
  max_attention_window: null
  avg_seq_len: null
  enable_block_reuse: true
  block_reuse_config:
    snapshot_interval: 256
    enable_branch_snapshot: false
scheduler_config:
  context_chunking_policy: null
cuda_graph_config:
  batch_sizes: null
  num_tokens: null
  seq_lens: null
  enable_padding: true
verify: false
plugins: []
transforms:
  shard: {}
  normalize_sliding_window: {}
  cache_latent_attention: {}
  insert_cached_attention: {backend: auto}
  insert_cached_state: {}
  group_kv_pools: {}
  gather_logits: {}
  addmm_to_linear: {}
  fuse_routing: {}
  merge_linears: {}
  fuse_activations: {}
  fuse_norms: {}
  fuse_rope: {}
  fuse_latent_rope: {}
  fuse_residuals: {}
  fuse_experts: {}
  fuse_recurrent: {}
  pack_cpu_weights: {}
  quantize_fp8: {}
  fuse_linears: {}
  tabulate_positions: {}
