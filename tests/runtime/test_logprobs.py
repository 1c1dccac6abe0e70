import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from autodeploy.core.scores import read_row
from autodeploy.runtime.logprobs import score


def check(logits, tokens, tops, rows):
    exact = logits.double().log_softmax(-1)
    for values, token, top, row in zip(exact, tokens, tops, map(read_row, rows), strict=True):
        assert next(iter(row)) == token
        for each, entry in row.items():
            assert entry.logprob == pytest.approx(values[each].item(), abs=1e-5)
            assert entry.rank == 1 + (values > values[each]).sum()
        likeliest = values.sort(descending=True).values[:top].tolist()
        assert sorted(values[list(row)].tolist(), reverse=True)[: len(likeliest)] == likeliest
        assert len(row) <= top + 1


@given(st.data(), st.integers(1, 12), st.sampled_from([torch.bfloat16, torch.float32]))
def test_rows_hold_the_actual_token_and_their_own_number_of_the_likeliest(data, vocab, dtype):
    three = {"min_size": 3, "max_size": 3}
    row = st.lists(st.integers(-4, 4), min_size=vocab, max_size=vocab)  # with many ties
    logits = torch.tensor(data.draw(st.lists(row, **three)), dtype=dtype)
    tokens = data.draw(st.lists(st.integers(0, vocab - 1), **three))
    tops = data.draw(st.lists(st.integers(0, 15), **three))
    original = logits.clone()
    check(logits, tokens, tops, score(logits, torch.tensor(tokens, dtype=torch.int32), max(tops)).rows(tops))
    assert torch.equal(logits, original)


def test_a_failed_row_leaves_the_others_alone():
    logits = torch.tensor([[math.nan, 0.0], [0.0, -math.inf]])
    _, row = score(logits, torch.tensor([-1, 1]), 1).rows([1, 1])
    assert [(token, entry.logprob, entry.rank) for token, entry in read_row(row).items()] == [
        (1, -math.inf, 2),
        (0, 0, 1),
    ]


@pytest.mark.gpu
def test_scoring_does_not_wait_for_the_device():
    logits = torch.randn(4, 50257, generator=torch.Generator().manual_seed(0)).bfloat16()
    tokens = [0, 50256, 7, int(logits[3].argmax())]
    on_device = logits.cuda(), torch.tensor(tokens, dtype=torch.int32).cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        scores = score(*on_device, 5)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    check(logits, tokens, [5, 0, 2, 1], scores.rows([5, 0, 2, 1]))
