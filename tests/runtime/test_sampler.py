"""Each test with a `device` runs on the reference and, where there is a GPU, on the kernel."""

import math
import random

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from autodeploy.core.sampling_params import SamplingParams
from autodeploy.core.step import Admission
from autodeploy.custom_ops.launch import kernel
from autodeploy.custom_ops.sample import gumbel_noise
from autodeploy.runtime.sampler import Sampler

DTYPES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=["bf16", "fp16", "fp32"])


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    before = kernel.launches["sample"]
    yield request.param
    assert (kernel.launches["sample"] > before) == (request.param == "cuda")


def admission(slot, tokens=(0,), prompt_len=None, seed=0, **fields):
    params = SamplingParams(seed=seed, **fields).with_defaults({})
    return Admission(slot, params, list(tokens), prompt_len or len(tokens))


def admitted(admissions, vocab, device):
    sampler = Sampler(1 + max(each.slot for each in admissions), vocab, device)
    sampler.admit(admissions)
    return sampler


def step(sampler, logits, slots, positions):
    device = sampler.last_tokens.device
    slots, positions = (torch.tensor(list(part), dtype=torch.int32, device=device) for part in (slots, positions))
    return sampler.sample(logits.to(device), slots, positions).tolist()


def draws(logits, count, device, **fields):
    """One request's tokens from the same logits at `count` positions."""
    sampler = admitted([admission(0, **fields)], len(logits), device)
    return step(sampler, logits.to(device).expand(count, -1), [0] * count, range(count))


def random_logits(rows, vocab, scale=1.0, seed=0):
    return scale * torch.randn(rows, vocab, generator=torch.Generator().manual_seed(seed))


def processed(logits, request):
    """The scores that transformers would sample from, with OpenAI's two penalties in their place."""
    _, params, tokens, prompt_len, _ = request
    ids, scores = torch.tensor([tokens]), logits.float().cpu()[None]
    if params.logit_bias:
        scores = transformers.SequenceBiasLogitsProcessor({(t,): b for t, b in params.logit_bias.items()})(ids, scores)
    scores = transformers.RepetitionPenaltyLogitsProcessor(params.repetition_penalty)(ids, scores)
    counts = torch.bincount(ids[0, prompt_len:], minlength=len(logits))
    scores = scores - (counts * params.frequency_penalty + (counts > 0) * params.presence_penalty)
    if stops := list(params.stop_token_ids):
        scores = transformers.MinNewTokensLengthLogitsProcessor(prompt_len, params.min_tokens, stops)(ids, scores)
    if params.temperature:
        scores = transformers.TemperatureLogitsWarper(params.temperature)(ids, scores.double())
        if params.top_k > 0:
            scores = transformers.TopKLogitsWarper(params.top_k)(ids, scores)
        if params.top_p < 1:
            nucleus = transformers.TopPLogitsWarper(params.top_p)(ids, scores)
            scores = scores.where(scores >= nucleus[nucleus.isfinite()].min(), -math.inf)  # we keep ties at its edge
        scores = transformers.MinPLogitsWarper(params.min_p)(ids, scores)
    return scores[0].numpy()


def expected_token(logits, request):
    scores = processed(logits, request)
    if request.params.temperature:
        scores = scores + gumbel_noise(request.params.seed, len(request.tokens) - 1, np.arange(len(scores)))
    return int(scores.argmax())


def random_request(slot, logits, rng):
    likely = logits.topk(min(6, len(logits))).indices.tolist()  # so that marks change the outcome
    tokens = rng.choices([*likely, len(logits) - 1], k=rng.randint(1, 8))
    choices = {
        "temperature": [0, 0.3, 0.8, 2],
        "top_k": [1, 2, 20, 1000, len(logits) - 1],
        "top_p": [0, 0.1, 0.6, 0.95],
        "min_p": [0.01, 0.3, 1],
        "repetition_penalty": [0.7, 1.3],
        "presence_penalty": [-1, 1.5],
        "frequency_penalty": [-0.5, 0.7],
        "logit_bias": [{rng.choice(likely): -100, len(logits) - 1: 4.3}, {rng.choice(likely): 1.1}],
        "min_tokens": [1, 3, 6],
    }
    fields = {name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.4}
    return admission(
        slot, tokens, rng.randint(1, len(tokens)), rng.getrandbits(63), stop_token_ids=likely[:2], **fields
    )


def check_against_transformers(logits, device, seed):
    rng = random.Random(seed)
    rows, vocab = logits.shape
    slots = rng.sample(range(rows), rows)
    requests = [random_request(slot, row, rng) for slot, row in zip(slots, logits, strict=True)]
    sampler = admitted(requests, vocab, device)
    original = logits.clone()
    for _ in range(3):
        tokens = step(sampler, logits, slots, [len(request.tokens) - 1 for request in requests])
        assert tokens == [expected_token(row, request) for row, request in zip(logits, requests, strict=True)]
        assert sampler.last_tokens[slots].tolist() == tokens
        for request, token in zip(requests, tokens, strict=True):
            request.tokens.append(token)
    assert torch.equal(logits, original)


@given(vocab=st.integers(3, 300), scale=st.sampled_from([0.05, 1, 5]), seed=st.integers(0, 2**32))
def test_any_settings_match_transformers(vocab, scale, seed):
    check_against_transformers(random_logits(4, vocab, scale, seed).bfloat16(), "cpu", seed)


@DTYPES
@pytest.mark.parametrize(("vocab", "rows"), [(5, 40), (1003, 40), (50257, 6)])
def test_strided_rows_match_transformers(device, dtype, vocab, rows):
    logits = random_logits(rows, vocab + 2, 2).to(device, dtype)[:, :vocab]
    check_against_transformers(logits, device, vocab)


@pytest.mark.gpu
@DTYPES
@pytest.mark.parametrize(("vocab", "scale"), [(128256, 0.6), (151936, 4), (262144, 0.6), (262147, 4)])
def test_kernel_matches_the_reference_at_full_size(dtype, vocab, scale):
    rng, before = random.Random(vocab), kernel.launches["sample"]
    logits = (random_logits(48, vocab, scale) - 3).to(dtype)
    requests = [random_request(slot, row, rng) for slot, row in enumerate(logits)]
    ours, reference = (admitted(requests, vocab, device) for device in ("cuda", "cpu"))
    for ahead in range(2):
        batch = logits, range(48), [len(request.tokens) - 1 + ahead for request in requests]
        assert step(ours, *batch) == step(reference, *batch)
    assert kernel.launches["sample"] == before + 2


def assert_fits(counts, probabilities):
    """Pearson's chi-square test at a level of 0.001."""
    possible, expected = probabilities > 0, probabilities * counts.sum()
    assert not counts[~possible].any()
    assert expected[possible].min() > 5
    statistic = ((counts - expected)[possible] ** 2 / expected[possible]).sum()
    assert torch.special.gammaincc((possible.sum() - 1) / 2, statistic / 2) > 0.001


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"temperature": 0.8, "top_p": 0.7},
        {"top_k": 5},
        {"min_p": 0.2},
        {"temperature": 2, "top_k": 9, "top_p": 0.8},
    ],
    ids=str,
)
def test_draws_have_the_distribution_of_transformers(device, fields):
    logits = random_logits(1, 20)[0]
    counts = torch.tensor(draws(logits, 4000, device, **fields)).bincount(minlength=20)
    assert_fits(counts, torch.tensor(processed(logits, admission(0, **fields))).softmax(0))


def test_a_long_tail_of_unlikely_tokens_gets_its_share(device):
    logits = torch.zeros(16384)
    logits[0] = math.log(16384)
    groups = (torch.tensor(draws(logits, 2000, device)) + 1023) // 1024  # token 0, then 1024 at a time
    shares = torch.zeros(17).index_add(0, (torch.arange(16384) + 1023) // 1024, logits.softmax(0))
    assert_fits(groups.bincount(minlength=17), shares)


def test_neighbouring_seeds_and_positions_are_independent(device):
    first, second = (torch.tensor(draws(torch.zeros(6), 3001, device, seed=seed)) for seed in (7, 8))
    for a, b in (first, second), (first[1:], second[:-1]), (first[1:], first[:-1]):
        assert_fits((6 * a + b).bincount(minlength=36), torch.full([36], 1 / 36))


def test_slot_batch_and_preemption_do_not_change_a_request(device):
    logits = random_logits(12, 51)
    fields = {"seed": 2**63 - 1, "top_p": 0.9, "frequency_penalty": 2, "repetition_penalty": 1.5}
    sampler, alone = admitted([admission(0, [1, 2], **fields)], 51, device), [1, 2]
    for row in logits:
        alone += step(sampler, row[None], [0], [len(alone) - 1])

    sampler, moved = Sampler(3, 51, device), [1, 2]
    for index, row in enumerate(logits):
        slot, other = index % 3, (index + 1) % 3
        sampler.admit([admission(other, range(51), 1, presence_penalty=2), admission(slot, moved, 2, **fields)])
        moved += step(sampler, torch.stack([-row, row]), [other, slot], [50, len(moved) - 1])[1:]
    assert moved == alone


def test_a_slot_forgets_its_last_request(device):
    sampler = admitted([admission(0, temperature=0, logit_bias={0: 100})], 3, device)
    logits = torch.tensor([[0.0, 1.0, 0.5]])
    assert step(sampler, logits, [0], [0]) == [0]
    for fields in {}, {"presence_penalty": -2}:
        sampler.admit([admission(0, temperature=0, **fields)])
        assert step(sampler, logits, [0], [0]) == [1]


def test_min_tokens_masks_the_stop_tokens_for_exactly_that_long(device):
    sampler = admitted([admission(0, [0] * 5, temperature=0, min_tokens=2, stop_token_ids=[2, 2])], 3, device)
    assert [step(sampler, torch.tensor([[0.0, 1.0, 9.0]]), [0], [at])[0] for at in range(4, 8)] == [1, 1, 2, 2]


@DTYPES
def test_greedy_takes_the_lowest_of_tied_tokens(device, dtype):
    logits = torch.full([70000], -1.0, dtype=dtype)
    logits[[4099, 4100, 32770, 69999]] = torch.tensor([-0.0, 0.0, 0.0, 0.0], dtype=dtype)
    assert draws(logits, 1, device, temperature=0) == [4099]


@pytest.mark.parametrize(
    ("fields", "possible"),
    [
        ({"temperature": 1e-300}, {1}),
        ({"temperature": 1e-7, "top_p": 0.5, "min_p": 0.5}, {1}),
        ({"temperature": 1e300}, {0, 1, 3}),
        ({"temperature": 1e300, "top_k": 4, "top_p": 0.9}, {0, 1, 3}),
        ({"top_k": 10**30, "repetition_penalty": 1e300, "min_tokens": 10**30}, {1, 3}),
    ],
    ids=str,
)
def test_extreme_settings(device, fields, possible):
    logits = torch.tensor([-60000, 60000, -math.inf, 59999.5, -math.inf])
    assert set(draws(logits, 100, device, **fields)) == possible


@DTYPES
@pytest.mark.parametrize("fields", [{"temperature": 0}, {"top_k": 3, "top_p": 0.5, "presence_penalty": 1}], ids=str)
def test_a_broken_row_fails_alone(device, dtype, fields):
    logits = random_logits(7, 9001).to(dtype)
    logits[0, 9000], logits[1, 17], logits[2], logits[4:] = math.nan, math.inf, -math.inf, math.nan
    logits[3, 5] = 50
    sampler = admitted([admission(slot, **fields) for slot in range(4)], 9001, device)
    sampler.last_tokens.fill_(9)
    assert step(sampler, logits, [0, 1, 2, 3, 4, 4, 4], [0] * 7) == [-1, -1, -1, 5, -1, -1, -1]
    assert sampler.last_tokens.tolist() == [0, 0, 0, 5, 0]


def test_memory_is_what_it_allocates():
    states = vars(Sampler(3, 50257, "meta")).values()
    held = sum(state.nbytes for state in states if state._base is None)  # A view takes no memory of its own.
    assert Sampler.memory(3, 50257) == held


@pytest.mark.gpu
def test_one_graph_serves_requests_that_are_admitted_while_it_runs():
    rng, logits = random.Random(0), random_logits(8, 1000, 2).bfloat16().cuda()
    rounds = [[random_request(slot, row, rng) for slot, row in enumerate(logits)] for _ in range(10)]
    all_positions = torch.tensor([[len(each.tokens) - 1 for each in requests] for requests in rounds]).int().cuda()
    sampler, slots, positions = Sampler(8, 1000, "cuda"), torch.arange(8).int().cuda(), all_positions[0].clone()
    sampler.sample(logits, slots, positions)
    graph, before, results = torch.cuda.CUDAGraph(), kernel.launches["sample"], []
    with torch.cuda.graph(graph):
        tokens = sampler.sample(logits, slots, positions)
    assert kernel.launches["sample"] == before + 1

    torch.cuda._sleep(10**8)  # the host gets far ahead of the device
    torch.cuda.set_sync_debug_mode("error")
    try:
        for requests, round_positions in zip(rounds, all_positions, strict=True):
            sampler.admit(requests)
            positions.copy_(round_positions)
            graph.replay()
            results.append(tokens.clone())
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for requests, result in zip(rounds, results, strict=True):
        assert result.tolist() == [expected_token(row, each) for row, each in zip(logits, requests, strict=True)]
