"""Pictures in bfloat16, through the kernels and the CUDA graphs."""

import pytest
import torch

from autodeploy import LLM
from tests.custom_ops.attention.attention_cases import Batch, Layer
from tests.helpers import gpu_references
from tests.tiny_vision import CASES, errors, generate, pixtral_without_torchvision, requests, save_image_text

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("case", CASES)
def test_results_are_as_accurate_as_transformers(case, tmp_path):
    graphs = {"batch_sizes": [4], "num_tokens": [72]}
    with pixtral_without_torchvision():
        model, processor, marker = save_image_text(tmp_path, case, torch.bfloat16)
        llm = LLM(
            tmp_path,
            dtype="bfloat16",
            max_seq_len=256,
            max_num_tokens=72,
            max_batch_size=4,
            cuda_graph_config=graphs,
            kv_cache_config={"max_tokens": 2048},
        )
    with llm:
        given = requests(marker)
        # Prompts that are scored run outside the CUDA graphs, so those that are not come first.
        results = generate(llm, given, score_prompts=False, new_tokens=24) + generate(llm, given)
        assert llm.stats()["compiles_after_warmup"] == 0
    exact, half = (errors(results, given * 2, each, processor) for each in gpu_references(model))
    ours = exact.square().mean().sqrt()
    theirs = (exact - half).square().mean().sqrt()
    print(f"error against float32: ours {ours:.5f}, transformers' {theirs:.5f}")
    assert ours <= 1.5 * theirs


@pytest.mark.parametrize("layer", [Layer(8, 4, 128), Layer(8, 2, 256, window=100), Layer(4, 1, 512)], ids=str)
def test_the_kernels_let_a_block_see_all_of_itself(layer):
    batch = Batch(layer, [(1, 300), (700, 900), (40, 40)], "cuda")
    _, (slot, row, _, _), (other_slot, other_row, _, _) = batch.spans
    blocks = [(slot, row + 5, 256, 461), (slot, row + 400, 300, 900), (other_slot, other_row, 9, 9), (0, 0, 0, 0)]
    causal = batch.run("torch")
    batch.options["blocks"] = torch.tensor(blocks, dtype=torch.int32, device="cuda")
    expected = batch.run("torch")
    assert (expected - causal).abs().max() > 0.5
    torch.testing.assert_close(batch.run(), expected, atol=3e-2, rtol=2e-2)
