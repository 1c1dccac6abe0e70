"""What the op samples is tested through the Sampler, in tests/runtime/test_sampler.py."""

import numpy as np
import pytest
import torch

from autodeploy.custom_ops.sample import SETTINGS_LAYOUT, gumbel_noise, sample
from tests.custom_ops.fusion_checks import CAPABILITIES, compiling


def arguments(rows, vocab, dtype, device):
    with torch.device(device):
        slots, positions = torch.zeros(2, rows, dtype=torch.int32)
        settings = torch.zeros(1, SETTINGS_LAYOUT.size // 8, dtype=torch.int64)
        marks, last_tokens = torch.zeros(1, vocab, dtype=torch.int32), torch.zeros(1, dtype=torch.int32)
        return torch.randn(rows, vocab, dtype=dtype), slots, positions, settings, marks, marks.float(), last_tokens


@CAPABILITIES
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_one_kernel_compiles_for_every_batch_and_vocabulary(capability, dtype):
    with compiling(capability) as take:
        take(sample, *arguments(1, 50257, dtype, "meta"))
        assert len(take(sample, *arguments(256, 262144, dtype, "meta"))) == 1


def test_the_fake_agrees_with_the_reference():
    torch.library.opcheck(sample, arguments(3, 16, torch.float32, "cpu"), test_utils=("test_faketensor",))


def test_noise_is_gumbel_and_uncorrelated():
    noise = np.stack([gumbel_noise(3, position, np.arange(2**15)) for position in range(8)]).astype(np.float64)
    uniform = np.sort(np.exp(-np.exp(-noise.ravel())))
    error = 1 / np.sqrt(noise.size)
    assert np.abs(uniform - np.linspace(0, 1, noise.size)).max() < 1.95 * error  # Kolmogorov-Smirnov at 0.001
    for shift, axis in (1, 0), (1, 1), (2, 1), (256, 1):
        assert abs(np.corrcoef(noise.ravel(), np.roll(noise, shift, axis).ravel())[0, 1]) < 3.3 * error
