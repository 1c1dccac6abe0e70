"""An op that waits for the GPU is found, named, and left out of the CUDA graphs."""

import pytest
import torch

from autodeploy import transform
from autodeploy.compiler.planner import plan
from autodeploy.configs.layers import load_config
from autodeploy.runtime.waiting import watched
from autodeploy.transforms.graph import call
from tests.helpers import assert_as_accurate, deploy, gpu_references, greedy, random_tokens

aten = torch.ops.aten
BODIES = {
    "plain": lambda x: x * torch.tensor(1.0) + 0,
    "item": lambda x: x + 0 * x.flatten()[0].isnan().item(),
    "branch": lambda x: x.clone() if x.isfinite().any() else x * 1,
    "mask": lambda x: x + 0 * len(x[x > 0]),
    "copy": lambda x: x.cpu().to(x.device).clone(),
}


@torch.library.custom_op("waiting_test::identity", mutates_args=())
def identity(x: torch.Tensor, body: str) -> torch.Tensor:
    return BODIES[body](x)


identity.register_fake(lambda x, body: torch.empty_like(x))


@transform(before="fuse_linears")
def add_identities(program, body: str) -> int:
    for node in program.calls(aten.silu.default):
        node.update_arg(0, call(node, torch.ops.waiting_test.identity.default, node.args[0], body))
    return 1


@pytest.mark.parametrize("body", ["plain", "item", "branch", "mask"])
@torch.inference_mode()
def test_the_first_call_shows_whether_an_op_waits(body):
    found = []
    op = watched(torch.ops.waiting_test.identity.default, torch.device("cpu"), found.append)
    x = torch.randn(5)
    assert torch.equal(op(x, body), x)
    assert torch.equal(op(x, body), x)
    assert len(found) == (body != "plain")


@transform
def write_through_a_mask(program) -> int:
    """As `input_ids[input_ids == image_token] = 0` does, but after the transform that would spell it as `where`."""
    tokens = program.input("tokens")
    first = min(tokens.users)
    zero = call(first, aten.zeros.default, [], dtype=torch.int32, device=program.device)
    mask = call(first, aten.lt.Scalar, tokens, 0)
    first.replace_input_with(tokens, call(first, aten.index_put.default, tokens, [mask], zero))
    return 1


def test_a_plan_names_one_of_torchs_ops_that_waits(tiny):
    folder = str(tiny("llama")[0])
    config = load_config(folder, None, {"dtype": "bfloat16", "transforms": {"write_through_a_mask": {}}})
    [line] = plan(folder, config, 2**33).slow_paths
    assert line.startswith("index_put (1 call") and line.endswith(
        "waits for the GPU, so it runs outside the CUDA graphs."
    )


@pytest.mark.gpu
@pytest.mark.parametrize("body", ["plain", "copy"])
def test_the_model_keeps_its_graphs_and_its_results(tiny, caplog, body):
    folder, model = tiny("llama", initializer_range=0.05)
    added = {"add_identities": {"body": body, "before": "fuse_activations"}, "write_through_a_mask": {}}
    limits = {"max_batch_size": 4, "max_num_tokens": 32, "kv_cache_config": {"max_tokens": 512}}
    with deploy(folder, device="cuda", dtype="bfloat16", transforms=added, **limits) as llm:
        results = llm.generate([random_tokens(n, n) for n in (1, 9, 40)], greedy(12, logprobs=50), use_tqdm=False)
        named = [line.split()[0] for line in llm.stats()["slow_paths"]]
        assert llm.stats()["compiles_after_warmup"] == 0
    assert named == ["index_put", "waiting_test::identity"][: 1 + (body != "plain")]
    assert caplog.text.count("Slow path: ") == len(named)
    assert_as_accurate(results, *gpu_references(model))
