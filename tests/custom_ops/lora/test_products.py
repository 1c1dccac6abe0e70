import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from autodeploy.custom_ops.linear.activation import activate
from autodeploy.custom_ops.lora.products import GROUP, lora_expand, lora_shrink
from autodeploy.custom_ops.lora.tiles import make_tiles, most_tiles, slots_of_rows
from tests.custom_ops.fusion_checks import launching

SLOTS = 3
CASES = {  # inputs, widths, activation, gated
    "merged": (1096, [136, 8, 520], "identity", False),
    "gated": (64, [328, 328], "silu", True),
    "gated in one layer": (72, [80], "gelu_tanh", True),
    "long rows": (9224, [64], "gelu", False),
}


@given(st.lists(st.integers(-1, SLOTS - 1), max_size=70), st.integers(0, 40))
def test_a_padded_batch_finds_each_row_once_in_its_first_tiles(slots, padding):
    rows = len(slots) + padding
    tiles = make_tiles(np.array(slots, np.int32), 110, SLOTS)[: most_tiles(rows, SLOTS)]
    listed = tiles[:, 1:].ravel()
    assert sorted(listed[(listed >= 0) & (listed < rows)]) == list(range(rows))
    assert slots_of_rows(torch.from_numpy(tiles), rows).tolist() == slots + [-1] * padding


def compare(case, rows, by_row, dtype, device, tolerance):
    """What `usages` says is unused holds NaN."""
    inputs, widths, activation, gated = CASES[case]
    torch.manual_seed(rows)
    repeats = 1 + by_row
    x = torch.randn(rows, inputs).to(dtype)
    y = torch.randn(rows * repeats, sum(widths)).to(dtype)
    slots = torch.randint(-1, SLOTS, (len(y),), dtype=torch.int32)
    slots[0] = 1
    a = torch.full((SLOTS, len(widths), 3 * GROUP, inputs), torch.nan, dtype=dtype)
    b = torch.full((SLOTS, 3, sum(widths), GROUP), torch.nan, dtype=dtype)
    affine = torch.full((SLOTS, 2, sum(widths)), torch.nan)
    usages = torch.zeros(SLOTS, len(widths), 2, dtype=torch.int32)
    expected = y.double()
    for slot in range(SLOTS):
        own = slots == slot
        for layer, columns in enumerate(torch.arange(sum(widths)).split(widths)):
            groups = (slot + 2 * layer) % 4
            down = (torch.randn(groups * GROUP, inputs) / inputs**0.5).to(dtype)
            up = (torch.randn(len(columns), groups * GROUP) / 4).to(dtype)
            a[slot, layer, : len(down)] = down
            b[slot, :groups, columns] = up.view(len(columns), groups, GROUP).transpose(0, 1)
            changed = expected[:, columns] + x.repeat_interleave(repeats, 0).double() @ down.double().T @ up.double().T
            if rescales := (slot + layer) % 2:
                affine[slot, :, columns] = torch.rand(2, len(columns))
                changed = changed * affine[slot, 0, columns] + affine[slot, 1, columns]
            usages[slot, layer] = torch.tensor([groups, rescales])
            expected[:, columns] = changed.where(own[:, None], expected[:, columns])

    assignment = slots if by_row else torch.from_numpy(make_tiles(slots.numpy(), 400, SLOTS))
    x, y, a, b, affine, usages, assignment = (each.to(device) for each in (x, y, a, b, affine, usages, assignment))
    sums = lora_shrink(x, a, usages, assignment, repeats)
    result = lora_expand(y, sums, b, affine, usages, assignment, widths, activation, gated)
    expected = activate(expected, activation, gated)
    torch.testing.assert_close(result.cpu().double(), expected, atol=4 * tolerance, rtol=tolerance)


@pytest.mark.parametrize("by_row", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_each_row_gets_its_own_adapter(case, by_row):
    compare(case, 19, by_row, torch.float32, "cpu", 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("by_row", [False, True])
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_kernels_give_each_row_its_own_adapter(case, by_row, dtype):
    for rows in 1, 7, 150:
        with launching("lora_shrink", "lora_expand"):
            compare(case, rows, by_row, dtype, "cuda", 2 * torch.finfo(dtype).eps)
