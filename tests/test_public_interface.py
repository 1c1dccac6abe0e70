"""What users' programs are written against. Add to these lists freely; changing an entry breaks someone."""

import dataclasses
import inspect
import re
import warnings

import pytest

import autodeploy
from autodeploy.cli.app import run
from autodeploy.configs.layers import load_config
from autodeploy.configs.schema import Config
from autodeploy.server.app import create_app
from autodeploy.transforms import graph

CALLS = {
    "LLM.__init__": "model config settings",
    "LLM.generate": "prompts params use_tqdm",
    "LLM.chat": "messages params use_tqdm tools",
    "LLM.encode": "prompts pooling normalize truncate_prompt_tokens",
    "LLM.score": "query documents truncate_prompt_tokens",
    "LLM.embed": "prompts",
    "LLM.classify": "prompts",
    "LLM.get_tokenizer": "",
    "LLM.update_weights": "source",
    "LLM.sleep": "level",
    "LLM.wake_up": "tags",
    "LLM.reset_prefix_cache": "",
    "LLM.stats": "",
    "LLM.close": "",
    "AsyncLLM.__init__": "model config settings",
    "AsyncLLM.generate": "prompt params",
    "AsyncLLM.chat": "messages params tools",
    "AsyncLLM.encode": "prompts pooling normalize truncate_prompt_tokens",
    "AsyncLLM.score": "query documents truncate_prompt_tokens",
    "AsyncLLM.stats": "",
    "AsyncLLM.close": "",
    "Program.calls": "targets",
    "Program.input": "name",
}
FIELDS = {
    "SamplingParams": "max_tokens min_tokens temperature top_p top_k min_p seed n stop stop_token_ids ignore_eos "
    "logprobs prompt_logprobs repetition_penalty presence_penalty frequency_penalty logit_bias skip_special_tokens "
    "structured_outputs",
    "StructuredOutputsParams": "json json_object regex choice grammar",
    "RequestOutput": "request_id prompt prompt_token_ids prompt_logprobs outputs finished num_cached_tokens",
    "CompletionOutput": "index text token_ids logprobs finish_reason stop_reason",
    "EncodeOutput": "request_id prompt prompt_token_ids data",
    "Logprob": "logprob rank",
    "Program": "graph device dtype max_seq_len capturable",
}
SETTINGS = """
dtype device max_seq_len max_batch_size max_num_tokens enable_chunked_prefill load_format skip_tokenizer_init revision
trust_remote_code model_kwargs verify plugins transforms scheduler_config.context_chunking_policy
kv_cache_config.layout kv_cache_config.tokens_per_block kv_cache_config.free_gpu_memory_fraction
kv_cache_config.max_tokens kv_cache_config.max_attention_window kv_cache_config.avg_seq_len
kv_cache_config.enable_block_reuse kv_cache_config.block_reuse_config.snapshot_interval
kv_cache_config.block_reuse_config.enable_branch_snapshot cuda_graph_config.batch_sizes cuda_graph_config.num_tokens
cuda_graph_config.seq_lens cuda_graph_config.enable_padding quantization world_size kv_cache_config.dtype
"""
TRANSFORMS = """
normalize_sliding_window cache_latent_attention insert_cached_attention insert_cached_state group_kv_pools gather_logits
addmm_to_linear merge_linears fuse_activations fuse_norms fuse_rope fuse_residuals pack_cpu_weights fuse_linears
tabulate_positions shard fuse_routing fuse_experts fuse_recurrent fuse_latent_rope quantize_fp8
"""
FLAGS = {  # beside --config, --set and one for each setting
    "generate": "chat input output json max-tokens temperature top-p top-k min-p repetition-penalty seed stop resume "
    "ignore-eos",
    "encode": "input pooling normalize no-normalize truncate-prompt-tokens json",
    "serve": "host port api-key served-model-name max-queue replicas",
    "config": "json",
    "plan": "memory json",
    "check": "length registry junit json",
    "explain": "html memory json verify",
    "eval": "task data limit num-fewshot registry record junit json",
    "bench": "concurrency batch requests input-len output-len temperature top-p seed url request-rate dataset json",
}
ROUTES = {
    "GET": "/health /live /ready /version /metrics /v1/models /v1/models/{name}",
    "POST": "/v1/chat/completions /v1/completions /v1/embeddings /v1/rerank /tokenize /detokenize "
    "/rerank /v2/rerank /score /v1/score /classify /pooling",
}


@pytest.mark.parametrize("call", CALLS)
def test_calls_keep_their_parameters_in_order(call):
    owner, name = call.split(".")
    expected = CALLS[call].split()
    assert (
        list(inspect.signature(getattr(getattr(autodeploy, owner), name)).parameters)[1:][: len(expected)] == expected
    )


@pytest.mark.parametrize("name", FIELDS)
def test_classes_keep_their_fields(name):
    assert {field.name for field in dataclasses.fields(getattr(autodeploy, name))} >= set(FIELDS[name].split())


def test_errors_keep_their_bases():
    for name in "ConfigError", "RequestError", "UnsupportedModelError", "CheckpointError":
        assert issubclass(getattr(autodeploy, name), autodeploy.AutoDeployError)
    assert issubclass(autodeploy.ConfigError, ValueError)
    assert issubclass(autodeploy.RequestError, ValueError)


@pytest.mark.parametrize("command", FLAGS)
def test_commands_keep_their_flags(command, capsys):
    with pytest.raises(SystemExit):
        run([command, "--help"])
    offered = re.findall(r"(?:^  | / |, )--([\w-]+)", capsys.readouterr().out, re.MULTILINE)
    assert set(offered) >= {"config", "set", "max-seq-len", *FLAGS[command].split()}


def test_the_server_keeps_its_routes():
    with warnings.catch_warnings(action="ignore"):  # that GET and HEAD share an id
        paths = create_app(None).openapi()["paths"]
    offered = {(method.upper(), path) for path, methods in paths.items() for method in methods}
    assert offered >= {(method, path) for method, paths in ROUTES.items() for path in paths.split()}


def test_the_ray_application_keeps_its_arguments():
    from autodeploy.replicas.application import build

    names = "model replicas served_model_name max_queue config settings"
    assert set(build.__annotations__["args"].model_fields) >= set(names.split())


def test_settings_transforms_and_helpers_keep_their_names():
    helpers = "TOKENS argument call constants is_call replace reshape token_axis value"
    assert set(Config.dotted_keys()) >= set(SETTINGS.split())
    assert set(load_config("any/model").transforms) >= set(TRANSFORMS.split())
    assert set(graph.__all__) >= set(helpers.split())
    assert callable(autodeploy.transform)
