"""Pictures in bfloat16, through the kernels and the CUDA graphs."""

import pytest
import torch

from autodeploy import LLM
from autodeploy.engine.in_process import run_requests
from tests.custom_ops.attention.attention_cases import Batch, Layer
from tests.helpers import gpu_references, greedy
from tests.tiny_vision import errors, generate, picture, pixtral_without_torchvision, requests, save_image_text
from tests.tiny_vision_types import CASES

pytestmark = pytest.mark.gpu


def deployed(case, folder):
    graphs = {"batch_sizes": [4], "num_tokens": [72]}
    with pixtral_without_torchvision():
        model, processor, marker = save_image_text(folder, case, torch.bfloat16)
        llm = LLM(
            folder,
            dtype="bfloat16",
            max_seq_len=256,
            max_num_tokens=72,
            max_batch_size=4,
            cuda_graph_config=graphs,
            kv_cache_config={"max_tokens": 2048},
        )
    return llm, model, processor, marker


@pytest.mark.parametrize("case", CASES)
def test_results_are_as_accurate_as_transformers(case, tmp_path):
    llm, model, processor, marker = deployed(case, tmp_path)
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


@pytest.mark.parametrize("case", ["qwen3_5", "qwen3_vl", "gemma3"])
def test_a_tower_that_runs_out_of_memory_fails_only_its_own_request(case, tmp_path, caplog):
    llm, _, _, marker = deployed(case, tmp_path)
    with llm:
        given = requests(marker)
        before = generate(llm, given, score_prompts=False)
        llm.reset_prefix_cache()
        [alone] = llm.generate(given[2][0], greedy(8, logprobs=0), use_tqdm=False)
        llm.reset_prefix_cache()

        neighbour = llm.prepare(given[2][0], greedy(8, logprobs=0))
        failing = llm.prepare({"prompt": f"{marker}?", "multi_modal_data": {"image": picture(99)}}, greedy(4))
        door = llm._deployment.plan.source.vision.door
        with door.model.register_forward_pre_hook(lambda *_: torch.empty(1 << 40, device="cuda")):
            for _ in run_requests(llm._deployment.engine, [neighbour, failing]):
                pass
        assert "for a request with a picture, the log" in str(failing.error)
        assert "OutOfMemoryError" in caplog.text
        assert neighbour.output.outputs[0].token_ids == alone.outputs[0].token_ids

        # These take the blocks and the slot that the failed request filled with NaN.
        llm.reset_prefix_cache()
        after = generate(llm, given, score_prompts=False)
    assert [each.outputs[0].token_ids for each in after] == [each.outputs[0].token_ids for each in before]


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
