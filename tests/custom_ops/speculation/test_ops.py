import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from autodeploy.custom_ops.speculation.continue_suffix import LONGEST_MATCH, continue_suffix
from autodeploy.custom_ops.speculation.judge_drafts import NO_RATE, judge_drafts
from autodeploy.custom_ops.speculation.rectangle import rectangle


def integers(*values):
    return torch.tensor(values, dtype=torch.int32)


def continued(tokens, count):
    """By brute force: try the longest suffix first, and its latest earlier place."""
    end = len(tokens) - 1
    matches = (
        place
        for length in range(min(LONGEST_MATCH, end), 0, -1)
        for place in range(end - 1, length - 2, -1)
        if tokens[place + 1 - length : place + 1] == tokens[-length:]
    )
    tokens, place = list(tokens), next(matches, end - 1)
    for number in range(count):
        tokens.append(tokens[place + 1 + number])
    return tokens[-count:]


@given(st.lists(st.integers(0, 2), min_size=1, max_size=60), st.integers(1, 7))
def test_a_suffix_goes_on_as_its_best_match_did(tokens, count):
    history = integers([9] * 61, tokens + [9] * (61 - len(tokens)))
    assert continue_suffix(history, integers(1), integers(len(tokens) - 1), count).tolist() == [
        continued(tokens, count)
    ]


def test_a_rectangle_pads_each_span():
    slots, positions, spans = rectangle(integers(4, 2, 9), integers(10, 20, 0), integers(5, 1, -1), 1, 2, 9)
    assert (slots.tolist(), positions.tolist()) == ([4, 4, 2, 9, 9, 9], [11, 12, 21, 0, 0, 0])
    assert spans.tolist() == [[4, 0, 2, 13], [2, 2, 1, 22], [0, 0, 0, 0]]


@pytest.mark.gpu
def test_the_kernels_equal_their_references():
    torch.manual_seed(0)
    history = torch.randint(3, (40, 5000), dtype=torch.int32)
    history[1], history[2] = 7, torch.arange(5000)
    slots, ends = torch.arange(40, dtype=torch.int32), torch.randint(5000, (40,), dtype=torch.int32)
    ends[0] = 0
    on_gpu = continue_suffix(history.cuda(), slots.cuda(), ends.cuda(), 7)
    assert on_gpu.cpu().equal(continue_suffix(history, slots, ends, 7))
    lengths = torch.randint(-1, 7, (40,), dtype=torch.int32)
    on_gpu = rectangle(slots.cuda(), ends.cuda(), lengths.cuda(), -1, 5, 40)
    for ours, expected in zip(on_gpu, rectangle(slots, ends, lengths, -1, 5, 40), strict=True):
        assert ours.cpu().equal(expected)


@pytest.mark.gpu
@pytest.mark.parametrize("rate", [NO_RATE, 0.7])
def test_the_judging_kernel_equals_its_reference(rate):
    def judged(device):
        torch.manual_seed(0)
        tokens, samples = (torch.randint(2, (200, 4), dtype=torch.int32).to(device) for _ in range(2))
        starts, counts = (torch.randint(most, (200,), dtype=torch.int32).to(device) for most in (2**21, 4))
        live = torch.arange(200, dtype=torch.int32, device=device).clamp(max=180)
        gained, accepted = torch.full_like(tokens, 99), torch.full_like(live, 99)
        for column in range(4):
            live = judge_drafts(
                samples[:, column], live, tokens, starts, counts, gained, accepted, column, 180, -2, rate
            )
        return gained.tolist(), accepted.tolist()

    assert judged("cuda") == judged("cpu")
    assert set(judged("cpu")[1]) == {-1, 0, 1, 2, 3}
