"""What to do about a name of vLLM's or TensorRT-LLM's that we cannot honour.

Only a name that is neither a setting nor an alias is looked up here. Without this table it would be taken for a
misspelling, and the user would be sent to a setting that looks like it and means something else.
"""

from fnmatch import fnmatchcase

# Patterns of names, and their remedy. The first match counts.
REFUSALS = {
    "api_key server.api_key": "The key never comes from a file. Set AUTODEPLOY_API_KEY, or give `serve` --api-key.",
    "hf_token": "Set HF_TOKEN, or run `hf auth login`.",
    "download_dir": "Set HF_HUB_CACHE to that folder.",
    "device_ids gpus_per_node": "Choose the GPUs with CUDA_VISIBLE_DEVICES, and their number with world_size.",
    "data_parallel_* dp_* enable_attention_dp attention_dp_config enable_lm_head_tp_in_adp enable_scale_out": (
        "Run `autodeploy serve --replicas N`, where each replica holds the whole model."
    ),
    "pipeline_parallel_size pp_* *context_parallel_size cp_* dcp_* ep_size moe_*parallel_size enable_expert_parallel "
    "*eplb* *elastic_ep* expert_placement_strategy enable_ep_*": (
        "A model is split in one way here: set tensor_parallel_size to the number of GPUs."
    ),
    "nnodes node_rank master_* distributed_* cpu_distributed_* ray_* orchestrator_type": (
        "A model runs on the GPUs of one machine: set tensor_parallel_size, and add machines as replicas."
    ),
    "cpu_offload_* offload_*": "Weights stay on the GPU. Set quantization: fp8, or raise tensor_parallel_size.",
    "swap_space kv_offloading_backend kv_cache_config.secondary_offload_min_priority kv_cache_config.onboard_blocks": (
        "Set kv_cache_config.host_cache_size, which keeps evicted blocks in host memory."
    ),
    "kv_cache_memory* num_gpu_blocks_override kv_cache_config.max_gpu_total_bytes": (
        "Cap the cache in tokens, with kv_cache_config.max_tokens. `autodeploy plan` gives the bytes of a token."
    ),
    "calculate_kv_scales kv_cache_dtype_skip_layers": "kv_cache_dtype: fp8 holds for all layers. Leave this out.",
    "kv_transfer_config kv_connector_config cache_transceiver_config ec_* *kv_loads*": (
        "Prefill and decode run in one engine, with its own cache. Leave it out."
    ),
    "disable_sliding_window": "Set the windows with kv_cache_config.max_attention_window.",
    "rope_scaling rope_theta": "Give it inside hf_overrides.",
    "hf_config_path model_weights config_format": "Give one model in the transformers format, and hf_overrides.",
    "tokenizer_revision code_revision": "`revision` holds for all of a model's files. Or give `tokenizer` a folder.",
    "tokenizer_mode custom_tokenizer": "transformers chooses the tokenizer's class. For another one, set `tokenizer`.",
    "tokens_only": "Set skip_tokenizer_init.",
    "runner task convert pooler_config override_pooler_config": (
        "The checkpoint says what the model is for. For another pooling, give `pooling` to `encode`."
    ),
    "quantization_config allow_deprecated_quantization force_dynamic_quantization quant_config": (
        "A quantised checkpoint needs no setting. To quantise another as it loads, set quantization: fp8."
    ),
    "speculative_config.prompt_lookup_* speculative_config.suffix_decoding_* speculative_config.max_matching_*": (
        "Drafts follow the longest match that there is. Leave it out."
    ),
    "speculative_config.synthetic_acceptance_length": "Give synthetic_acceptance_rates, with a rate for each draft.",
    "speculative_config.*parallel_size": "Every rank holds the whole drafter. Leave it out.",
    "speculative_config.rejection_sample_method speculative_config.draft_sample_method": (
        "A draft stands if it equals the model's own sample. Leave it out."
    ),
    "speculative_config.max_model_len speculative_config.enforce_eager speculative_config.kv_cache_dtype": (
        "The drafter takes the model's own. Leave it out."
    ),
    "speculative_config.num_speculative_tokens_per_batch_size speculative_config.disable_by_batch_size": (
        "The engine times each size of batch, and chooses the number of drafts for it. Leave it out."
    ),
    "spec_* speculative_model* speculative_draft_* num_speculative_tokens decoding_config": (
        "Give the drafter as speculative_config's method, model and num_speculative_tokens."
    ),
    "lora_config peft_cache_config": "Set enable_lora, max_loras, max_lora_rank and lora_modules.",
    "lora_dtype fully_sharded_loras lora_extra_* lora_target_modules enable_*_lora* *_active_lora *_mm_loras": (
        "With enable_lora, every layer takes adapters, in the model's dtype and split as the model is. Leave it out."
    ),
    "*mm_* *media* video_* encoder_cache_size": (
        "Only images are served, with the settings in multimodal_config. Leave it out."
    ),
    "max_input_len": "max_seq_len limits a prompt and its output together.",
    "max_beam_width": "There is no beam search. Sample several continuations with `n`.",
    "max_num_queued_*": "server.max_queue limits the sequences that run or wait.",
    "max_num_active_seqs max_num_scheduled_tokens long_prefill_* max_*partial_prefills": (
        "Shape a step with max_num_seqs, max_num_batched_tokens and scheduler_config.context_chunking_policy."
    ),
    "scheduling_policy scheduler_cls scheduler_reserve_* scheduler_config.capacity_* scheduler_config.dynamic_* "
    "batch_wait_* cache_aware_* prefill_schedule_interval watermark": (
        "Requests run in the order that they came, and are preempted when the cache is full. Leave it out."
    ),
    "logprobs_mode": "Log-probabilities are those of the raw logits. Leave it out.",
    "*logits_processor* masked_token_ids": "Use logit_bias or structured_outputs in the request.",
    "structured_outputs_config* guided_decoding_*": "Structured output is always on, through llguidance. Leave it out.",
    "chat_template_content_format trust_request_* response_role tool_* reasoning_* exclude_tools_* cohere_* "
    "anthropic_*": "The chat template decides this. To change it, set chat_template to your own file.",
    "cudagraph_capture_sizes cuda_graph_sizes": "Set cuda_graph_config.batch_sizes and cuda_graph_config.num_tokens.",
    "max_cudagraph_capture_size max_seq_len_to_capture": "Set cuda_graph_config.max_batch_size or .num_tokens.",
    "compilation_config torch_compile_config compile_backend optimization_level performance_mode ir_op_priority "
    "*_backend attention_config kernel_config moe_config *flashinfer* monokernel enable_autotuner": (
        "Kernels are chosen for the model and the GPU. Leave it out; `autodeploy explain` shows the choices."
    ),
    "ssl_* enable_ssl_refresh uds middleware grpc_port h11_*": "Put a proxy in front of the server for this.",
    "allow_credentials allowed_methods allowed_headers": "Name the pages that may call, with allowed_origins.",
    "*log_stats *log_requests *log_outputs *log_deltas *access_log* *log_level max_log_len log_error_stack "
    "logging_config print_iter_log *_logging*": "Choose what is logged with --log-level and --log-format.",
    "*_metrics *_metrics_* otlp_* collect_detailed_traces custom_histogram_buckets profiler_config *nvtx* *_stats* "
    "enable_server_load_tracking kv_events_config jit_monitor_*": "/metrics and `stats()` are always on. Leave it out.",
    "additional_config aggregate_* allreduce_strategy async_scheduling* aux_output_config backend checkpoint_* dbo_* "
    "diffusion_config disable_* enable_*_endpoint enable_batch_sharded_sampling enable_cumem_allocator enable_dbo "
    "enable_extensible_kv_cache enable_fault_tolerance enable_hc_sp enable_min_latency enable_nccl_* "
    "enable_offline_docs enable_flash_* enable_prompt_* enable_request_id_headers enable_return_* enable_shm_* "
    "enable_tqdm enable_trace_replay engram_config env_overrides fail_on_* fault_tolerance_config "
    "fingerprint_* garbage_collection_* gather_generation_logits ignore_patterns io_processor_plugin "
    "kv_sharing_* *mamba_* max_parallel_loading_workers max_tokenize_tokens model_class_overrides model_impl "
    "model_loader_extra_config numa_* *postprocess_* prefix_cach*_* prefix_match_unit pt_load_map_location "
    "renderer_* *replayssm* return_sampling_mask *safetensors_* sampler_* sleep_* sparse_attention_config sse_* "
    "stream_interval swa_* ubatch_size use_fp64_gumbel use_tqdm_on_load use_cute_* watchdog_config watermark_config "
    "weight_transfer_config worker_* nvfp4_gemm_config build_config kv_cache_config.*partial_reuse "
    "kv_cache_config.sink_token_length kv_cache_config.event_* kv_cache_config.cross_* kv_cache_config.use_*": (
        "It sets a part of their engine that has no counterpart here. Leave it out."
    ),
}


def refusal(name: str) -> str | None:
    """The sentences that refuse a dotted name, if it is one of theirs."""
    for patterns, remedy in REFUSALS.items():
        if any(fnmatchcase(name, pattern) for pattern in patterns.split()):
            return f"{name} is not supported. {remedy}"
    return None
