"""Chains of small ops become generated kernels, which compute what the ops did."""

import random

import pytest
import torch
import torch.nn.functional as F

from autodeploy.compiler.compiler import rewrites
from autodeploy.compiler.verify.changes import operations
from autodeploy.compiler.verify.verdict import verify
from autodeploy.configs.layers import load_config
from autodeploy.custom_ops.generated.generated import generated
from autodeploy.custom_ops.generated.indices import Index, Variable
from autodeploy.custom_ops.generated.source import write_kernel
from autodeploy.custom_ops.launch.gpus import CARDS
from autodeploy.custom_ops.launch.kernel import planning_for
from autodeploy.custom_ops.launch.nvrtc import compile_cubin
from autodeploy.custom_ops.linear.activation import gated_activation
from autodeploy.custom_ops.linear.norm import add_norm, norm
from autodeploy.model.source import Source
from autodeploy.tools.explanation.nodes import is_free, op_name
from autodeploy.transforms import pipeline
from tests.transforms.small_graphs import SmallGraph

aten = torch.ops.aten


def rms(x):
    wide = x.float()
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-2)).to(x.dtype)


def heads(x, size):
    return x.reshape(1, -1, x.shape[-1] // size, size)


def rope_of_two_tensors(x, ids, w):
    angles = ids[None, None, :, None].to(x.dtype) * 0.125 + w[0, :32] * 0
    results = []
    for part in x.split([192, 64], -1):
        turning = heads(part, 32).transpose(1, 2)
        swapped = torch.cat([-turning[..., 16:], turning[..., :16]], -1)
        results.append((turning * angles.cos() + swapped * angles.sin())[0].transpose(0, 1))
    return results


def neighbours_swapped(x, ids, w):
    return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * w[0]


def clamped_gate(x, ids, w):
    rows = x.reshape(-1, 32)  # several for each token
    gate, up = rows[:, ::2].clamp(max=0.7), rows[:, 1::2].clamp(-0.7, 0.7)
    return (up + 1) * gate * torch.sigmoid(gate * 1.702)


def residual_and_norm(x, ids, w):
    total = x + x.roll(1, -1) * w[1]
    return total, rms(total) * w[0]


def tuned_ops_and_a_scale(x, ids, w):
    normed, total = add_norm(x, x * 0.5, w[0], w[1], None, 1e-2, False)
    return gated_activation(norm(normed * w[2, 0], w[3], w[4], 1e-2, True), "gelu_tanh"), total


def tuned_op_before_a_matmul(x, ids, w):
    normed, total = add_norm(x, x, None, w[1], None, 1e-2, False)
    return F.linear(normed, w[:48] * 0.2).tanh() + total


def masked_lookup(x, ids, w):
    hidden = F.embedding(torch.where((ids == 3) | (ids > 40), 0, ids)[None], w)
    return hidden * 3 + x, w[:, :8].index_select(0, ids), w[:, 0][ids.long() - 25]


def hashed_lookup(x, ids, w):
    """The products need all 64 bits, and the remainders have either sign."""
    mixed = torch.bitwise_xor(ids.long() * (2**56 + 12345), (ids.long() - 20) * (2**49 + 77))
    return F.embedding(mixed % 23 - mixed % -19, w) + x


def doubly_stochastic(x, ids, w):
    matrix = x[..., :16].reshape(1, -1, 4, 4).float().sigmoid()
    for _ in range(3):
        matrix = matrix / matrix.sum(-1, keepdim=True)
        matrix = matrix / matrix.sum(-2, keepdim=True)
    return (matrix[..., None] * heads(x, 16)[:, :, None]).sum(3)


def mixed_streams(x, ids, w):
    streams = heads(x, 1280)
    mixing = x[..., :16].reshape(1, -1, 4, 4).softmax(-1)
    mixed = torch.matmul(mixing.transpose(-1, -2), streams) + streams * w[0, :1280]
    return mixed, rms(mixed.flatten(2))


def many_normed_heads(x, ids, w):
    """Several blocks share the queries' rows, and others take the key and the gate."""
    query, key, gate = x.split([48 * 256, 256, 1024], -1)
    results = [gate.sigmoid()]
    for normed in (rms(heads(query, 256)), rms(heads(key, 256))):
        results.append(torch.cat([normed[..., :192], neighbours_swapped(normed[..., 192:], ids, w[:, :64])], -1))
    return results


def unknown_router(x, ids, w):
    scores = F.softplus(x * w[0]).sqrt()
    chosen = scores.gather(-1, (ids[None, :, None] * w[1, :6].float().abs().mul(9).long()) % 40)
    return chosen / chosen.sum(-1, keepdim=True)


def gathered_heads(x, ids, w):
    order = (ids[None, :, None, None] + w[1, :3, None].float().abs().mul(9).long()) % 4
    return rms(heads(x, 32)).gather(2, order.expand(-1, -1, -1, 24))


def heads_first(x, ids, w):
    """The matmul's operand and result both have their heads ahead of their tokens."""
    mixed = torch.bmm(heads(x, 16)[0].transpose(0, 1).tanh(), w[:16, :16].expand(4, 16, 16))
    return rms(mixed).transpose(0, 1) * 2


def read_twice(x, ids, w):
    """One view of the chain's result is taken only after the op that ends the chain."""
    stacked = torch.stack([x * 2, x + 1])
    return stacked[0].roll(1, -1) * stacked[1]


# The function, the width of x, and the kernels that are left: how many generated ones, and which of torch's.
CASES = {
    "rope of two tensors": (rope_of_two_tensors, 256, 1, []),
    "neighbours swapped": (neighbours_swapped, 48, 1, []),
    "clamped gate": (clamped_gate, 96, 1, []),
    "residual and norm": (residual_and_norm, 2880, 1, ["roll"]),
    "wide norm": (lambda x, ids, w: rms(x) * w[0], 12288, 1, []),
    "odd norm": (lambda x, ids, w: F.layer_norm(x, [75], w[0], w[1]), 75, 1, []),
    "norms of two sizes": (lambda x, ids, w: rms(heads(rms(x) * F.silu(x * w[0]), 96)), 960, 1, []),
    "tuned ops and a scale": (tuned_ops_and_a_scale, 512, 1, []),
    "a tuned op alone": (lambda x, ids, w: norm(x, w[0], None, 1e-2, False), 64, 0, ["norm"]),
    "a tuned op's second result": (tuned_op_before_a_matmul, 48, 1, ["add_norm", "linear"]),
    "softcap": (lambda x, ids, w: (x / 3).tanh() * 3, 50257, 1, []),
    "masked lookup": (masked_lookup, 64, 1, []),
    "hashed lookup": (hashed_lookup, 64, 1, []),
    "softmax": (lambda x, ids, w: heads(x, 40).softmax(-1).masked_fill(heads(x, 40) < 0, 0), 120, 1, []),
    "doubly stochastic": (doubly_stochastic, 64, 1, []),
    "mixed streams": (mixed_streams, 5120, 1, []),
    "a long product": (lambda x, ids, w: heads(x * 2, 32) @ heads(x, 32).transpose(2, 3), 64, 1, ["matmul"]),
    "a product with a weight": (lambda x, ids, w: heads(x * 2, 4) @ w[:4], 64, 1, ["matmul"]),
    "a product over tokens": (lambda x, ids, w: x[..., :4].transpose(1, 2) @ (x * 2), 8, 1, ["matmul"]),
    "many normed heads": (many_normed_heads, 49 * 256 + 1024, 1, []),
    "normed heads reversed": (lambda x, ids, w: rms(heads(x, 256)).flip(2), 8192, 1, []),
    "unknown router": (unknown_router, 40, 1, []),
    "gathered heads": (gathered_heads, 128, 1, []),
    "gathered tokens": (lambda x, ids, w: (x * 2).gather(1, (ids * 0).long()[None, :, None]), 8, 1, ["gather"]),
    "read twice": (read_twice, 64, 2, ["roll"]),
    "heads first": (heads_first, 64, 2, ["bmm"]),
    "padded and cut": (lambda x, ids, w: aten.constant_pad_nd(heads(x, 24) * 2, [3, -8, 0, 1], 0.5), 72, 1, []),
    "reversed and repeated": (
        lambda x, ids, w: heads(x, 8).flip(-1).repeat_interleave(3, 2).repeat(1, 1, 2, 3),
        32,
        1,
        [],
    ),
    "joined reductions": (lambda x, ids, w: torch.cat([x[..., :5], heads(x, 32).amax(-1), rms(x)], -1), 96, 1, []),
    "activations": (lambda x, ids, w: F.softplus(x * 9) + F.gelu(x) * F.relu(x).square() - x.abs() ** 1.5, 64, 1, []),
    "signed root": (lambda x, ids, w: x.abs().sqrt() * x.sign() + F.relu(x).sign(), 64, 1, []),
    "logarithms": (lambda x, ids, w: F.logsigmoid(x * 9) - (x * 50).logsumexp(-1, keepdim=True) / 50, 64, 1, []),
    "variance": (lambda x, ids, w: x / heads(x, 64).var(-1) + F.leaky_relu(x), 64, 1, []),
    "a reduction too long": (lambda x, ids, w: (x * 2).sum(-1), 65536, 1, ["sum"]),
    "mixed tokens": (lambda x, ids, w: (x * 2).flip(1) + 1, 16, 2, ["flip"]),
    "tokens reordered": (lambda x, ids, w: (x * 2).transpose(1, 2).reshape(-1, 16) + 1, 16, 2, []),
}


def generated_for(case, dtype):
    function, width, _, _ = CASES[case]
    graph = SmallGraph(function, width, dtype)
    graph.transform("generate_kernels")
    return graph


def assert_close(graph, tokens, device, tolerance):
    for ours, exact in zip(*graph.results(tokens, device), strict=True):
        assert ours.shape == exact.shape
        assert (ours.float() - exact).abs().max() <= tolerance * exact.abs().max()


@pytest.mark.parametrize("case", CASES)
def test_a_chain_takes_what_it_can_and_keeps_the_result(case):
    graph = generated_for(case, torch.float32)
    launching = [op_name(node) for node in operations(graph.program.graph) if not is_free(node)]
    _, _, kernels, others = CASES[case]
    assert sorted(launching) == sorted(["generated"] * kernels + others)
    assert_close(graph, 5, "cpu", 1e-5)


@pytest.mark.parametrize(("case", "shared_out"), [("many normed heads", True), ("normed heads reversed", False)])
def test_blocks_share_a_tokens_rows_unless_one_needs_anothers(case, shared_out):
    [node] = generated_for(case, torch.bfloat16).program.calls(generated)
    assert (write_kernel(node.args[1]).blocks > 4) == shared_out


def test_a_clamped_index_is_unchanged_wherever_it_is_inside():
    rng = random.Random(0)
    for _ in range(500):
        count, size = rng.randint(1, 12), rng.randint(1, 40)
        index = Index.of(Variable("i", count)) * rng.choice([-8, -1, 1, 3, 8]) + rng.randint(-40, 40)
        clamped = index.clamped(size)
        for i in range(count):
            place = eval(str(index), {"i": i})
            assert eval(index.below(size), {"i": i}) == (place < size)
            if 0 <= place < size:
                assert eval(str(clamped), {"i": i}) == place
            elif clamped is not None:
                assert 0 <= eval(str(clamped), {"i": i}) < size


# A warp holds all of the first, a block the second, and several blocks share the third.
RANDOM_SHAPES = (4, 6), (4, 96), (16, 384)


def random_function(seed, rows, columns):
    """A few random moves, joins and reductions of [tokens, rows, columns], whose token axis may end up anywhere."""

    def function(x, ids, w):
        rng = random.Random(seed)
        x = x.reshape(-1, rows, columns) * w[0, :columns]
        tokens = 0
        for _ in range(6):
            axis = rng.choice([each for each in range(3) if each != tokens])
            size = x.shape[axis]
            some = rng.choice([1, 3, 8, 16])
            match rng.choice(["slice", "join", "flip", "transpose", "center", "peak", "pairs"]):
                case "slice":
                    x = aten.slice(x, axis, some % size, None, rng.choice([1, 2]))
                case "join":
                    x = torch.cat([aten.slice(x, axis, some % size).tanh(), x], axis)
                case "flip":
                    x = x + x.flip(axis) * 0.5
                case "transpose":
                    x, tokens = x.transpose(axis, tokens), axis
                case "center":
                    x = x - x.mean(axis, keepdim=True) * 0.5
                case "peak":
                    x = x + x.amax(axis, keepdim=True)
                case "pairs" if size % 2 == 0:
                    x = x.unflatten(axis, (size // 2, 2)).transpose(axis, axis + 1).flatten(axis, axis + 1)
        return x * 2

    return function


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_random_chains(device):
    for seed in range(60 if device == "cuda" else 15):
        rows, columns = RANDOM_SHAPES[seed % len(RANDOM_SHAPES)]
        graph = SmallGraph(random_function(seed, rows, columns), rows * columns)
        assert graph.transform("generate_kernels")["generate_kernels"]
        assert_close(graph, 3, device, 1e-5)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_kernels_of_a_whole_model_are_verified_like_any_rewrite(tiny, device):
    off = dict.fromkeys(["fuse_norms", "fuse_residuals", "fuse_activations", "fuse_rope"], False)
    settings = {"device": device, "dtype": "bfloat16", "max_seq_len": 32, "transforms": off}
    config = load_config("none", None, settings)
    source = Source(str(tiny("llama", num_hidden_layers=1)[0]), config, torch.device(device))
    with planning_for(CARDS["H100"].gpu if device == "cpu" else None):
        *_, last = rewrites(source, config, source.device, 32)
    verdict = verify(last.before, last.after, source)
    assert (last.after.matches["generate_kernels"], verdict.fault) == (5, None)
    assert verdict.compared >= 5


@pytest.mark.parametrize(
    ("case", "arch"), [("joined reductions", "sm_80"), ("doubly stochastic", "sm_80"), ("masked lookup", "sm_90a")]
)
def test_the_source_compiles(case, arch):
    [node] = generated_for(case, torch.bfloat16).program.calls(generated)
    assert compile_cubin("generated.cu", arch, {"BF16": 1}, write_kernel(node.args[1]).text)


def test_it_runs_after_a_transform_that_the_user_adds():
    @pipeline.transform
    def added_by_a_user(program) -> int:
        return 0

    stages = pipeline.stages(load_config("none", None, {"transforms": {"added_by_a_user": {}}}))
    assert [stage.name for stage in stages[-2:]] == ["added_by_a_user", "generate_kernels"]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("case", CASES)
def test_the_kernel_computes_the_chain(case, dtype):
    graph = generated_for(case, dtype)
    for tokens in (1, 37):
        assert_close(graph, tokens, "cuda", max(1e-5, 2 * torch.finfo(dtype).eps))
