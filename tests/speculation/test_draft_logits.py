"""A wrong drafter is merely slow, so each one's logits are held against its own reference on the same weights."""

import json
from functools import partial

import pytest
import torch
import transformers
from safetensors.torch import load_file

from autodeploy import SamplingParams
from tests.helpers import deploy, random_tokens
from tests.speculation.drafters import (
    BLOCK,
    DFLASH2,
    TAPS,
    VOCAB,
    save_block_drafter,
    save_dflash2,
    save_eagle3,
    save_with_mtp,
)

PROMPTS = [random_tokens(length, length, VOCAB) for length in (11, 6)]
HOT = SamplingParams(seed=0, temperature=4, max_tokens=24, ignore_eos=True)  # Shared noise then decides most tokens.


def drafted(folder, **speculative):
    """Each sequence's tokens, and its drafts' logits by (first position, number), where the earlier ones stood."""
    settings = {"max_num_tokens": 10, "kv_cache_config": {"tokens_per_block": 4}}
    llm = deploy(folder, speculative_config={"adaptive": False, **speculative}, **settings)
    drafter, rounds = llm._deployment.engine._runner._drafter, []
    propose, most = drafter.propose, llm._deployment.engine._runner._sizes.most_drafts

    def noting(current, guess):
        logits = []
        drafts = propose(current, lambda own, *rest: logits.append(own.clone()) or guess(own, *rest))
        for row, (slot, start, count) in enumerate(zip(current.slots, current.starts, current.counts, strict=True)):
            if count == most:  # The references have no shorter blocks.
                rounds.append((int(slot), int(start), drafts[row].tolist(), [own[row] for own in logits]))
        return drafts

    drafter.propose = noting
    results = llm.generate(PROMPTS, HOT, use_tqdm=False)
    for slot, result in enumerate(results):
        tokens = result.prompt_token_ids + result.outputs[0].token_ids
        found = {
            (start, number): own
            for own_slot, start, drafts, logits in rounds
            for number, own in enumerate(logits)
            if own_slot == slot and drafts[:number] == tokens[start + 1 :][:number]
        }
        assert {number for _, number in found} == set(range(len(rounds[0][2])))
        yield torch.tensor([tokens]), found


def taps_of(model, tokens):
    states = model(tokens, output_hidden_states=True).hidden_states
    return torch.cat([states[tap] for tap in TAPS], dim=-1)


def reference(method, folder, target, **options):
    """The model of the speculators package, with the drafter's weights and whatever it borrows from the target."""
    package = pytest.importorskip(f"speculators.models.{method}")
    name = {"eagle3": "Eagle3", "dflash": "DFlash", "dflash2": "DFlash2", "dspark": "DSpark"}[method]
    stored = json.loads((folder / "config.json").read_text())
    layers = transformers.AutoConfig.from_pretrained(folder, attn_implementation="eager")
    size = stored.get("draft_vocab_size", VOCAB)
    config = getattr(package, f"{name}SpeculatorConfig")(
        transformer_layer_config=layers, draft_vocab_size=size, **options
    )
    model = getattr(package, f"{name}DraftModel")(config).eval()
    tensors = {
        key.replace("midlayer.", "layers.0."): each for key, each in load_file(folder / "model.safetensors").items()
    }
    tensors.setdefault("embed_tokens.weight", target.model.embed_tokens.weight)
    tensors.setdefault("lm_head.weight", target.lm_head.weight)
    missing, unexpected = model.load_state_dict(tensors, strict=False)
    assert not unexpected and all(key.startswith("verifier_") for key in missing)
    return model


@pytest.mark.parametrize(
    ("layers", "options"), [(1, {}), (2, {"norm_before_residual": True, "fc_norm": True, "norm_output": True})]
)
@torch.no_grad()
def test_eagle3_matches_speculators(tiny, tmp_path, layers, options):
    folder, target = tiny("llama", vocab_size=VOCAB)
    model = reference("eagle3", save_eagle3(tmp_path, layers, **options), target, **options)
    ids, steps = torch.arange(len(model.d2t)) + model.d2t, []
    model.lm_head.register_forward_hook(lambda module, inputs, logits: steps.append(logits[0]))
    for tokens, found in drafted(folder, model=tmp_path):
        steps.clear()
        model(taps_of(target, tokens)[:, :-1], tokens[:, 1:], torch.zeros_like(tokens[:, 1:]), ttt_steps=3)
        for (start, number), ours in found.items():
            torch.testing.assert_close(ours[ids], steps[number][start - 1], atol=1e-3, rtol=0)
            assert ours.isfinite().sum() == len(ids)


BLOCK_DRAFTERS = {
    "dflash": (save_block_drafter, {}),
    "dflash2": (save_dflash2, DFLASH2),
    "dspark": (partial(save_block_drafter, markov_head_type="gated"), {"markov_rank": 16, "markov_head_type": "gated"}),
}


@pytest.mark.parametrize("method", BLOCK_DRAFTERS)
@torch.no_grad()
def test_block_drafters_match_speculators(tiny, tmp_path, method):
    folder, target = tiny("llama", vocab_size=VOCAB)
    save, own_options = BLOCK_DRAFTERS[method]
    options = {"block_size": BLOCK, "aux_hidden_state_layer_ids": TAPS, "mask_token_id": VOCAB - 1, **own_options}
    model = reference(method, save(tmp_path), target, **options)
    for tokens, found in drafted(folder, model=tmp_path):
        tokens = torch.nn.functional.pad(tokens, (0, BLOCK))  # The reference anchors no block near the end.
        taps, anchors = taps_of(target, tokens), tokens.shape[1] - BLOCK
        inputs = taps, tokens, torch.ones_like(tokens), taps[..., : target.config.hidden_size], torch.zeros_like(tokens)
        hidden, logits, _, _, places = model._backbone_forward(*inputs, max_anchors=anchors)
        logits = logits.view(anchors, BLOCK, -1)
        hidden = hidden.view(anchors, BLOCK, -1)
        block_tokens = tokens[0, places].view(anchors, BLOCK)
        if method == "dspark":
            logits += model.markov_head.block_bias(prev_token_ids=block_tokens, hidden_states=hidden)
        if method == "dflash2":
            candidates, scores = model.candidate_selector.select(logits, hidden, block_tokens.roll(1, 1))
            logits = torch.full_like(logits, -torch.inf).scatter(-1, candidates, scores)
        for (start, number), ours in found.items():
            torch.testing.assert_close(ours, logits[start, number + (method != "dspark")], atol=1e-3, rtol=0)


@pytest.mark.parametrize(("model_type", "under_mtp"), [("deepseek_v3", False), ("qwen3_next", True)])
@torch.no_grad()
def test_mtp_matches_transformers(tmp_path, model_type, under_mtp):
    from transformers.modeling_layers import MtpModel

    if not hasattr(MtpModel, "forward_layer"):
        pytest.skip("this transformers cannot run one step of the head")
    save_with_mtp(tmp_path, model_type, under_mtp)
    target = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")
    target.config.num_mtp_layers = 1
    target.config.mtp_layer_types = ["full_attention"]
    target._keys_to_ignore_on_load_unexpected = [r"^mtp\.", r"model\.layers\.4\."]
    model = MtpModel.from_pretrained(target)
    for tokens, found in drafted(tmp_path, method="mtp", num_speculative_tokens=2):
        states = target.model(tokens).last_hidden_state

        def step(states, end, tokens=tokens):
            positions = torch.arange(1, end + 1)[None]
            return model.forward_layer(0, states, positions, None, input_ids=tokens[:, 1 : end + 1])

        for (start, number), ours in found.items():
            result = step(states[:, :start], start)
            if number:
                result = step(torch.cat([states[:, :start], result[:, -1:]], dim=1), start + 1)
            torch.testing.assert_close(ours, model.shared_head(result[0, -1]), atol=1e-3, rtol=0)


@torch.no_grad()
def test_a_draft_model_gives_its_own_logits(tiny):
    folder, _ = tiny("llama", vocab_size=VOCAB)
    small_folder, small = tiny("gemma3_text", vocab_size=VOCAB)
    for tokens, found in drafted(folder, model=small_folder):
        expected = small(tokens).logits[0]
        for (start, number), ours in found.items():
            torch.testing.assert_close(ours, expected[start + number], atol=1e-3, rtol=0)
