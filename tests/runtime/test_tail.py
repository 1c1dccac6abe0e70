import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.helpers import assert_matches, deploy, greedy, random_tokens


def test_only_sampled_rows_go_through_the_rest_of_the_last_layer(tiny):
    folder, model = tiny("llama")
    unfused = {"pack_cpu_weights": False, "fuse_linears": False}  # so that torch counts the products
    llm = deploy(folder, max_batch_size=2, transforms=unfused, kv_cache_config={"enable_block_reuse": False})
    prompts = [random_tokens(40), random_tokens(9, seed=1)]
    assert_matches(llm, model, prompts, score_prompts=False)
    assert_matches(llm, model, prompts)

    def linear_flops(**fields):
        with FlopCounterMode(display=False) as counter:
            llm.generate(prompts, greedy(1, **fields), use_tqdm=False)
        return counter.get_flop_counts()["Global"][torch.ops.aten.mm]

    last = model.model.layers[-1]
    rest = sum(weight.numel() for weight in (last.self_attn.o_proj.weight, *last.mlp.parameters()))
    scoring = 47 * model.lm_head.weight.numel()
    assert linear_flops(prompt_logprobs=0) - linear_flops() == 2 * (47 * rest + scoring)
