"""Encoder CUDA graphs against eager runs of the same padded batches."""

import random
from pathlib import Path

import pytest
import torch
from transformers import AutoModel, BertConfig

from autodeploy.custom_ops.launch import kernel
from autodeploy.runtime.encoder_batch import Tokens, pad_batch
from tests.helpers import deploy, gpu_references, random_tokens, save_model
from tests.tiny import tiny_config

pytestmark = pytest.mark.gpu

BERT = BertConfig(hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536)
ON_GPU = {"device": "cuda", "dtype": "float16", "max_seq_len": 512, "kv_cache_config": {"max_tokens": 512}}


@pytest.fixture(scope="module", params=["bert", "tinyllama-1.1b"])
def llm(request, tmp_path_factory):
    if request.param == "bert":
        save_model(folder := tmp_path_factory.mktemp("bert"), BERT, auto_class=AutoModel)
    else:
        folder = Path(__file__).parents[1] / "models" / request.param
    with deploy(folder, load_format="auto" if request.param == "bert" else "dummy", **ON_GPU) as llm:
        yield llm


def batches(bucket, rng):
    """Full, ragged, single and mostly-dummy."""
    tokens, size, longest = bucket
    even = min(longest, tokens // size)
    shapes = [[even] * size, [rng.randint(1, even) for _ in range(size)], [min(longest, tokens - size + 1)]]
    shapes.append([rng.randint(1, even) for _ in range(max(1, size // 8))])
    return [[Tokens(random_tokens(length, rng.getrandbits(30), 30000)) for length in shape] for shape in shapes]


def test_every_graph_agrees_with_eager_and_launches_alike(llm, monkeypatch):
    runner, rng, launched = llm._deployment.encoder.runner, random.Random(0), []
    launch = kernel.Kernel.launch

    def recorded(self, grid, threads, *args, shared=0):
        launched.append((self, grid, threads, shared, [arg for arg in args if isinstance(arg, int | float)]))
        launch(self, grid, threads, *args, shared=shared)

    def eagerly(batch, bucket):
        launched.clear()
        return runner.run_eagerly(batch, bucket, *runner._usual), launched.copy()

    monkeypatch.setattr(kernel.Kernel, "launch", recorded)
    assert len(runner._graphs) == len(runner._captured) > 20
    with torch.inference_mode():
        for bucket in runner._captured:
            _, at_capture = eagerly(pad_batch([], bucket), bucket)
            assert any(entry[0].name.startswith("prefill_attention") for entry in at_capture)
            for batch in batches(bucket, rng):
                expected, launches = eagerly(batch, bucket)
                assert launches == at_capture
                torch.testing.assert_close(runner.replay(batch, bucket), expected[: len(batch)], atol=1e-3, rtol=0)
    assert llm.stats()["compiles_after_warmup"] == 0


def test_a_result_depends_on_neither_its_neighbours_nor_the_batch_before(llm):
    prompt, others = random_tokens(37, 0, 30000), [random_tokens(20, seed, 30000) for seed in range(1, 301)]
    [alone] = llm.encode([prompt])
    beside = llm.encode([*others[:5], prompt])[-1]
    llm.encode(others)
    assert torch.equal(llm.encode([*others[5:10], prompt])[-1].data, beside.data)  # the same bucket: the same bits
    for company in beside, llm.encode([*others[:200], prompt])[-1]:
        assert (company.data - alone.data).norm() <= 0.02 * alone.data.norm()


@pytest.mark.parametrize("model_type", ["bert", "modernbert"])
def test_bidirectional_attention_is_as_accurate_as_transformers(tmp_path, model_type):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "initializer_range": 0.05}
    own = {"local_attention": 128} if model_type == "modernbert" else {"is_decoder": False}
    model = save_model(tmp_path, tiny_config(model_type, **sizes, **own), torch.float16, auto_class=AutoModel)
    prompts = [random_tokens(length, length) for length in (1, 5, 128, 129, 500)]
    with deploy(tmp_path, **ON_GPU) as llm:
        results = llm.encode(prompts, pooling="none")
    for prompt, result in zip(prompts, results, strict=True):
        tokens = torch.tensor([prompt], device="cuda")
        exact, half = (each(tokens).last_hidden_state[0].float().cpu() for each in gpu_references(model, torch.float16))
        assert (result.data - exact).norm() <= 1.5 * (half - exact).norm()
