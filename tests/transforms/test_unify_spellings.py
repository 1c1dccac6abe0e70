"""Each spelling becomes the form that a fusion knows, and a near miss is left as it is."""

import pytest
import torch

from autodeploy.transforms.rotations import find_rotation
from tests.transforms.small_graphs import SmallGraph

aten = torch.ops.aten


def transformed(function, *names):
    graph = SmallGraph(function, 32)
    matches = graph.transform("unify_spellings", *names)
    torch.testing.assert_close(*graph.results(7))
    return graph.program, matches


NORMS = {
    "pow": lambda x: x * (x.pow(2).mean(-1, keepdim=True) + 0.1).pow(-0.5),
    "product": lambda x: x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 0.1),
    "division": lambda x: x / (x.square().mean(-1, keepdim=True) + 0.1).sqrt(),
    "reciprocal": lambda x: x * (1 / (x.pow(2).mean(-1, keepdim=True) + 0.1) ** 0.5),
}


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("spelling", NORMS)
def test_every_rms_norm_is_one_op(spelling, weighted):
    program, _ = transformed(lambda x, ids, w: NORMS[spelling](x) * (w[0] if weighted else 1), "fuse_norms")
    assert [user.target for user in program.input("x").users] == [torch.ops.autodeploy.norm.default]
    assert program.graph.output_node().all_input_nodes == list(program.input("x").users)


def as_halves(heads, angles, sign=1):
    first, second = heads.chunk(2, -1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * (sin if sign > 0 else -sin)], -1)


def as_complex(heads, angles):
    pairs = torch.view_as_complex(heads.reshape(*heads.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)).flatten(3)


@pytest.mark.parametrize("tokens_first", [False, True])
@pytest.mark.parametrize(
    ("rope", "interleaved"),
    [(as_halves, False), (as_complex, True), (lambda *args: as_halves(*args, sign=-1), None)],
    ids=["halves", "complex", "no rotation"],
)
def test_every_rope_is_found(rope, interleaved, tokens_first):
    def function(x, ids, w):
        heads, angles = x.reshape(1, -1, 4, 8), ids[None, :, None, None] * w[0, :4]
        return rope(heads, angles) if tokens_first else rope(heads.transpose(1, 2), angles.transpose(1, 2))

    program, _ = transformed(function)
    found = find_rotation(program.graph.output_node().all_input_nodes[0])
    assert (found and found[1].interleaved) == interleaved


def test_a_write_through_a_mask_becomes_an_op_that_does_not_wait():
    program, _ = transformed(lambda x, ids, w: torch.index_put(x, [ids[None] > 20], w[0, 0]))
    assert not program.calls(aten.index_put.default)


def test_layers_share_what_they_compute_from_positions():
    program, _ = transformed(
        lambda x, ids, w: x * ids.float().log1p()[:, None] + x.sin() * ids.float().log1p()[:, None]
    )
    assert len(program.calls(aten.log1p.default)) == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_default_eps_is_torchs(dtype):
    graph = SmallGraph(lambda x, ids, w: torch.rms_norm(x, [32]), 32, dtype)
    assert graph.transform("unify_spellings", "fuse_norms")["fuse_norms"] == 1
    [node] = graph.program.calls(torch.ops.autodeploy.norm.default)
    small = torch.full([32], 2.0**-12, dtype=dtype)  # its square is about the eps
    torch.testing.assert_close(torch.rms_norm(small, [32], eps=node.args[3]), torch.rms_norm(small, [32]))
