"""The ranks are threads here, so that many models are quick to try. tests/engine/distributed/ has real processes."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from autodeploy import ConfigError
from autodeploy.compiler.compiler import compile_program
from autodeploy.compiler.planner import plan
from autodeploy.configs.layers import load_config
from autodeploy.custom_ops import collectives
from autodeploy.custom_ops.take import embedding_part, take
from autodeploy.model.checkpoint import Checkpoint
from autodeploy.model.load import load
from autodeploy.model.source import Source
from autodeploy.transforms.graph import value
from autodeploy.transforms.program import Rank
from autodeploy.transforms.shard.parts import Part
from tests.helpers import compiled, random_tokens, reference_logits, run_program
from tests.model.formats.writers import write_blocks
from tests.tiny import tiny_config

CPU = torch.device("cpu")


class Threads:
    """What the collectives use of torch.distributed."""

    def __init__(self, size):
        self.size, self.given, self.own = size, [None] * size, threading.local()
        self.barrier = threading.Barrier(size, timeout=60)

    def run(self, function):
        def as_rank(rank):
            self.own.rank = rank
            return function(rank)

        with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(self.size) as pool:
            patch.setattr(collectives, "dist", self)
            return list(pool.map(as_rank, range(self.size)))

    def everyones(self, x):
        self.given[self.own.rank] = x.clone()
        self.barrier.wait()
        stacked = torch.stack(self.given)
        self.barrier.wait()
        return stacked

    def get_world_size(self):
        return self.size

    def all_reduce(self, x):
        x.copy_(self.everyones(x).sum(0))

    def broadcast(self, x, source):
        x.copy_(self.everyones(x)[source])

    def all_gather_into_tensor(self, result, x):
        result.copy_(self.everyones(x).flatten(0, 1))


def settings(folder, **others):
    return load_config(str(folder), None, {"device": "cpu", "max_seq_len": 64, **others})


def split_logits(folder, size, tokens, **others):
    config = settings(folder, world_size=size, **others)
    source = Source(str(folder), config, CPU)
    programs = [compile_program(source, config, CPU, 64, Rank(rank, size)) for rank in range(size)]
    assert all(program.pools == programs[0].pools for program in programs)
    return programs[0], Threads(size).run(lambda rank: run_program(source, programs[rank], tokens))


def layers(*kinds):
    return {"num_hidden_layers": len(kinds), "layer_types": list(kinds)}


ONE = {"num_hidden_layers": 1}
TIED = {**ONE, "num_key_value_heads": 2, "tie_word_embeddings": True, "vocab_size": 257}
# The last entry counts the layers' collectives. The tokens, the embedding and the logits take one each.
CASES = {
    "biases": ("llama", {**ONE, "attention_bias": True, "mlp_bias": True}, 4, 2),
    "tied, with an odd vocabulary": ("llama", TIED, 4, 2),
    "a norm across heads": ("olmo2", ONE, 2, 4),
    "fused projections": ("phi3", {**ONE, "num_key_value_heads": 2}, 4, 2),
    "no tp_plan": ("gpt2", {"n_layer": 1}, 2, 2),
    "parallel attention and MLP": ("gpt_neox", ONE, 2, 1),
    "interleaved rope": ("cohere", ONE, 4, 2),
    "sinks and transposed experts": ("gpt_oss", layers("sliding_attention"), 4, 2),
    "the delta rule and a shared expert": ("qwen3_next", layers("linear_attention", "full_attention"), 2, 4),
    "experts that weigh their inputs": (
        "llama4_text",
        {**layers("full_attention"), "no_rope_layers": [0], "num_experts_per_tok": 2},
        2,
        2,
    ),
    "a state-space layer": ("bamba", {"num_hidden_layers": 2, "attn_layer_indices": [1]}, 2, 6),
}


@pytest.mark.parametrize(("model_type", "overrides", "size", "exchanges"), CASES.values(), ids=CASES)
def test_every_rank_gives_the_logits_of_transformers(tiny, model_type, overrides, size, exchanges):
    (folder, model), tokens = tiny(model_type, **overrides), [*random_tokens(17), 63, 64, 192, 195, 255]
    program, results = split_logits(folder, size, tokens)
    for logits in results:
        torch.testing.assert_close(logits, reference_logits(model, tokens), atol=5e-4, rtol=0)
    assert program.matches["shard"] == 3 + exchanges
    weights = [node for node in program.graph.find_nodes(op="get_attr") if value(node).ndim == 2]
    whole = {node.target.split(".")[-2] for node in weights if any(user.target is not take for user in node.users)}
    assert whole <= {"wpe", "router", "gate", "shared_expert_gate"}


@pytest.mark.parametrize("case", ["biases", "fused projections", "a norm across heads"])
def test_the_fusions_match_as_often_as_on_one_device(tiny, case):
    model_type, overrides, size, _ = CASES[case]
    folder, _ = tiny(model_type, **overrides)
    whole, split = (compiled(folder, world_size=each)[1].matches for each in (1, size))
    assert split == whole | {"shard": split["shard"]}


def test_a_rank_holds_a_part_of_the_weights_and_of_the_pools(tiny):
    folder, model = tiny("llama", **TIED)
    one, two, four = (plan(str(folder), settings(folder, world_size=size)) for size in (1, 2, 4))
    assert [each.pools[0]["bytes_per_token"] for each in (one, two, four)] == [256, 128, 128]  # it has 2 KV heads
    matrices = sum(parameter.nbytes for parameter in model.parameters() if parameter.ndim > 1)
    assert one.weight_bytes - two.weight_bytes == matrices // 2 - 128  # half a row: 257 is odd
    assert four.weight_bytes < 0.65 * two.weight_bytes


@pytest.mark.parametrize(
    ("model_type", "overrides", "size", "message"),
    [
        ("llama", CASES["biases"][1], 3, "4 attention heads cannot.*work are: 1, 2, 4"),
        ("llama", {**ONE, "hidden_size": 96, "num_attention_heads": 6, "num_key_value_heads": 3}, 2, "3 KV.*: 1, 3, 6"),
        ("qwen3_moe", {**ONE, "num_experts": 6}, 4, r"6 experts cannot.*: 1, 2\."),
    ],
)
def test_a_size_that_does_not_divide_is_refused_with_those_that_do(tiny, model_type, overrides, size, message):
    with pytest.raises(ConfigError, match=message):
        compiled(tiny(model_type, **overrides)[0], world_size=size)


@pytest.mark.parametrize(
    ("others", "message"),
    [({"verify": True}, "Verify with world_size 1"), ({"transforms": {"shard": False}}, "Enable transforms.shard")],
)
def test_settings_that_cannot_go_with_a_split_are_refused(tmp_path, others, message):
    with pytest.raises(ConfigError, match=message):
        plan(str(tmp_path), settings(tmp_path, world_size=2, **others))


def test_what_stays_whole_gets_a_notice(tiny, caplog):
    compiled(tiny("bamba", **CASES["a state-space layer"][1])[0], world_size=2)
    assert "recurrent ops cannot be split" in caplog.text


@given(st.integers(1, 20), st.integers(1, 6))
def test_parts_of_any_vocabulary_join_to_all_of_it(size, ranks):
    table, masks = torch.arange(1.0, size + 1)[:, None], Part.even(0, size, ranks).mask

    def look_up_and_gather(rank):
        own, first = table[masks[rank]], int(np.argmax(masks[rank]))
        rows = embedding_part(own, torch.arange(size), first, rank * len(own) - first)
        return collectives.all_reduce(rows), collectives.all_gather(own, 0, size)

    for results in Threads(ranks).run(look_up_and_gather):
        assert all(torch.equal(result, table) for result in results)


def test_a_rank_reads_only_its_own_experts_and_no_whole_matrix(tiny, monkeypatch):
    source, program = compiled(tiny("qwen3_moe", **ONE, num_experts=8)[0], world_size=4)
    copied, copy = [], Checkpoint._copy
    monkeypatch.setattr(Checkpoint, "_copy", lambda self, key: copied.append(key) or copy(self, key))
    load(program.graph, source.weights([]))
    matrices = {key.removeprefix("model.layers.0.mlp.") for key in copied if "norm" not in key}
    own = {f"experts.{index}.{name}_proj.weight" for index in (0, 1) for name in ("gate", "up", "down")}
    assert matrices == {"gate.weight", *own}


def test_random_weights_are_parts_of_the_same_model(tiny):
    (folder, _), tokens = tiny("llama", **TIED), random_tokens(12)
    whole = run_program(*compiled(folder, load_format="dummy"), tokens)
    torch.testing.assert_close(split_logits(folder, 2, tokens, load_format="dummy")[1][1], whole, atol=1e-4, rtol=0)


@pytest.mark.parametrize("others", [{"quantization": "fp8"}, {"kv_cache_config": {"dtype": "fp8"}}], ids=str)
def test_fp8_costs_as_much_accuracy_as_on_one_device(tiny, others):
    (folder, model), tokens = tiny("qwen3_moe", **ONE, num_experts=8), random_tokens(60)
    (source, program), (split, [logits, _]) = compiled(folder, **others), split_logits(folder, 2, tokens, **others)
    assert split.matches == program.matches | {"shard": 5}
    ours, theirs = (
        (each - reference_logits(model, tokens)).norm(dim=-1).median()
        for each in (logits, run_program(source, program, tokens))
    )
    assert 0.7 < ours / theirs < 1.3


def test_an_fp8_checkpoint_is_cut_after_its_scales_apply(tmp_path):
    write_blocks(tmp_path, "qwen3_moe")
    whole = run_program(*compiled(tmp_path), tokens := random_tokens(12))
    torch.testing.assert_close(split_logits(tmp_path, 4, tokens)[1][3], whole, atol=1e-4, rtol=0)


def test_an_encoder_is_refused(tmp_path):
    tiny_config("bert", **ONE, architectures=["BertModel"], is_decoder=False).save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match="cannot be split"):
        plan(str(tmp_path), settings(tmp_path, world_size=2))
