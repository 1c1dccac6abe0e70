# The first layer of every deployment's settings. docs/settings.md says what each one means.
model: null
base_model: null
tokenizer: null
chat_template: null
registry_file: null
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
generation_config: auto
override_generation_config: {}
seed: null
quantization: null
world_size: 1
gpu_memory_utilization: null
kv_cache_config:
  layout: paged
  dtype: auto
  tokens_per_block: 32
  free_gpu_memory_fraction: 0.9
  max_tokens: null
  max_attention_window: null
  avg_seq_len: null
  host_cache_size: 0
  enable_block_reuse: true
  block_reuse_config:
    snapshot_interval: 256
    enable_branch_snapshot: false
scheduler_config:
  context_chunking_policy: null
cuda_graph_config:
  batch_sizes: null
  max_batch_size: 0
  num_tokens: null
  seq_lens: null
  enable_padding: true
speculative_config: null
multimodal_config:
  max_images: 8
  max_pixels: null
  max_images_per_step: 4
  allowed_media_domains: []
enable_lora: false
max_loras: 8
max_lora_rank: 64
max_expert_lora_rank: null
max_cpu_loras: 32
lora_modules: {}
chat_config:
  parse_reasoning: true
  allow_control_tokens: false
  default_chat_template_kwargs: {}
server:
  host: 127.0.0.1
  port: 8000
  served_model_name: null
  max_queue: 4096
  allowed_origins: []
  allowed_hosts: []
  enable_admin_routes: false
  shutdown_timeout: 300
  root_path: null
  max_logprobs: 100
  return_tokens_as_token_ids: false
  enable_force_include_usage: false
  enable_tokenizer_info_endpoint: false
enable_sleep_mode: false
verify: false
plugins: []
transforms:
  sparsify_experts: {}
  shard: {}
  normalize_sliding_window: {}
  cache_latent_attention: {}
  insert_cached_attention: {backend: auto}
  insert_cached_state: {}
  group_kv_pools: {}
  gather_logits: {}
  addmm_to_linear: {}
  fuse_routing: {}
  unify_spellings: {}
  merge_linears: {}
  fuse_activations: {}
  fuse_norms: {}
  fuse_rope: {}
  fuse_latent_rope: {}
  fuse_residuals: {}
  fuse_recurrent: {}
  apply_lora: {}
  fuse_experts: {}
  pack_cpu_weights: {}
  quantize_fp8: {}
  pack_experts: {}
  keep_packed: {}
  fuse_linears: {}
  keep_tables_on_host: {}
  tabulate_positions: {}
  share_attention_plans: {}
  replace_top_k: {}
  generate_kernels: {}
