"""What users' programs are written against. Add to these lists freely; changing an entry breaks someone."""

import dataclasses
import inspect

import pytest

import autodeploy
from autodeploy.cli.app import COMMANDS
from autodeploy.configs.layers import load_config
from autodeploy.configs.schema import Config
from autodeploy.transforms import graph

CALLS = {
    "LLM.__init__": "model config settings",
    "LLM.generate": "prompts params use_tqdm",
    "LLM.chat": "messages params use_tqdm tools",
    "LLM.encode": "prompts pooling normalize",
    "LLM.score": "query documents",
    "LLM.stats": "",
    "LLM.close": "",
    "AsyncLLM.__init__": "model config settings",
    "AsyncLLM.generate": "prompt params",
    "AsyncLLM.chat": "messages params tools",
    "AsyncLLM.encode": "prompts pooling normalize",
    "AsyncLLM.score": "query documents",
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
cuda_graph_config.seq_lens cuda_graph_config.enable_padding
"""
TRANSFORMS = """
normalize_sliding_window cache_latent_attention insert_cached_attention insert_cached_state group_kv_pools gather_logits
addmm_to_linear merge_linears fuse_activations fuse_norms fuse_rope fuse_residuals pack_cpu_weights fuse_linears
tabulate_positions
"""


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


def test_settings_transforms_commands_and_helpers_keep_their_names():
    commands = "generate encode serve config plan check explain eval bench"
    helpers = "TOKENS argument call constants is_call replace reshape token_axis value"
    assert set(Config.dotted_keys()) >= set(SETTINGS.split())
    assert set(load_config("any/model").transforms) >= set(TRANSFORMS.split())
    assert {command.__name__ for command in COMMANDS} >= set(commands.split())
    assert set(graph.__all__) >= set(helpers.split())
    assert callable(autodeploy.transform)
