"""A model whose tokens choose a bias for each distance to a key matches transformers."""

import copy

import pytest
import torch

from autodeploy.model.tracing.distance_bias import _goes_by_distance
from autodeploy.transforms.graph import TOKENS, call
from tests.engine.test_sparse_attention import assert_accurate_on_the_kernels
from tests.helpers import (
    assert_matches,
    deploy,
    random_tokens,
    reference_logits,
)

aten = torch.ops.aten
SHAPE = {
    "num_hidden_layers": 2,
    "layer_types": ["hybrid_sliding", "hybrid"],
    "mlp_layer_types": ["dense", "sparse"],
    "rel_extent": 11,
    "log_scaling_n_floor": 8,
    "logits_mup_width_multiplier": 1.0,
}


def test_chunked_prefill_and_decoding_match_transformers(tiny):
    folder, model = tiny("inkling_text", **SHAPE)
    prompts = [random_tokens(length, seed=length) for length in (40, 1, 27)]
    for layer in range(2):
        unbiased = copy.deepcopy(model)
        unbiased.model.layers[layer].self_attn.rel_logits_proj.proj.zero_()
        assert (reference_logits(unbiased, prompts[0]) - reference_logits(model, prompts[0])).abs().max() > 0.1
    llm = deploy(folder, max_num_tokens=17)
    assert_matches(llm, model, prompts, new_tokens=4)
    assert_matches(llm, model, prompts[2:], new_tokens=2, score_prompts=False)


@pytest.mark.parametrize(
    ("first", "end", "step", "is_read"),
    [(0, 600, 1, True), (1, 600, 1, False), (0, 601, 1, False), (0, 599, 1, False), (0, 600, 2, False)],
)
def test_only_a_bias_by_plain_distance_is_read(first, end, step, is_read):
    graph = torch.fx.Graph()
    positions, table = graph.placeholder("positions"), graph.placeholder("table")
    positions.meta["val"] = torch.empty(TOKENS, dtype=torch.long, device="meta")
    table.meta["val"] = torch.empty(1, 2, TOKENS, 600, device="meta")
    last = graph.output(None)
    distance = call(last, aten.sub.Tensor, call(last, aten.unsqueeze.default, positions, 1), positions)
    index = call(last, aten.clamp.default, call(last, aten.mul.Tensor, distance, step), 0, 599)
    outside = call(last, aten.lt.Scalar, distance, first), call(last, aten.ge.Scalar, distance, end)
    assert _goes_by_distance(index, call(last, aten.logical_or.default, *outside), table, {}, None) == is_read


@pytest.mark.gpu
def test_on_a_gpu(tiny):
    folder, model = tiny("inkling_text", **SHAPE | {"rel_extent": 200, "sliding_window_size": 100})
    assert_accurate_on_the_kernels(folder, model)
