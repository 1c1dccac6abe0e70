"""Whatever transforms do to a quantised weight, its packed form must stand for the same values."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.fx import Graph

from autodeploy.compiler.planner import plan
from autodeploy.configs.layers import load_config
from autodeploy.custom_ops.experts.fp8_experts import fp8_experts
from autodeploy.custom_ops.experts.packed_experts import packed_experts
from autodeploy.custom_ops.launch.gpus import CARDS
from autodeploy.custom_ops.quantized.scheme import Parts, Scheme, dequantize
from autodeploy.custom_ops.take import take
from autodeploy.transforms.graph import argument, call, value
from autodeploy.transforms.quantized import as_packed
from tests.custom_ops.quantized.matrices import random_packed
from tests.tiny import tiny_config

aten = torch.ops.aten


def random_move(draw, weight):
    """An op and its arguments."""
    shape = value(weight).shape
    axis = draw(st.integers(0, 2))
    start = draw(st.integers(0, shape[axis] - 1))
    stop = draw(st.integers(start + 1, shape[axis]))
    moves = [
        (take, weight, axis, [start, stop]),
        (aten.slice.Tensor, weight, axis, start, stop, draw(st.integers(1, 2))),
        (aten.cat.default, [weight, weight], axis),
        (aten.transpose.int, weight, axis, draw(st.integers(0, 2))),
        (aten.reshape.default, weight, [shape[1], shape[0], shape[2]]),
    ]
    return draw(st.sampled_from(moves))


@settings(max_examples=100)
@given(st.data())
def test_moves_keep_the_values_and_what_is_known_of_the_rows(data):
    scheme = Scheme("int4", 24, 8, zeros=True, rows=4)
    stored = random_packed(scheme, 2, 2).repeat_interleave(4, 1)
    graph = Graph()
    leaf = graph.placeholder("packed")
    leaf.meta["val"] = stored  # With real values as examples, each new node is computed.
    end = graph.output(None)
    weight = call(end, dequantize, leaf, str(scheme), torch.float32)
    for _ in range(data.draw(st.integers(1, 3))):
        weight = call(end, *random_move(data.draw, weight))
    if packed := as_packed(weight):
        assert torch.equal(dequantize(value(packed.node), str(packed.scheme), torch.float32), value(weight))
        blocks = Parts.of(value(packed.node), packed.scheme).scales.unflatten(1, (-1, packed.scheme.rows))
        assert (blocks == blocks[:, :, :1]).all()


@pytest.mark.parametrize(
    ("quantization", "op", "experts"),
    [
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, fp8_experts, 10),
        ({"quant_method": "awq", "group_size": 64}, packed_experts, 10),
        ({"quant_method": "awq", "group_size": 96}, packed_experts, 8),
    ],
)
def test_shared_experts_join_the_others_only_in_their_stored_format(tmp_path, quantization, op, experts):
    sizes = {"hidden_size": 256, "moe_intermediate_size": 256, "n_shared_experts": 2, "first_k_dense_replace": 0}
    config = tiny_config("glm4_moe", num_hidden_layers=1, **sizes)
    config.quantization_config = quantization
    config.save_pretrained(tmp_path)
    options = load_config(str(tmp_path), None, {"load_format": "dummy", "dtype": "bfloat16", "max_seq_len": 64})
    program = plan(str(tmp_path), options, card=CARDS["H100"]).program
    [layer] = program.calls(op)
    assert len(value(argument(layer, "up"))) == experts
    assert not program.calls(dequantize)
