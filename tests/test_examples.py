import runpy
from pathlib import Path

import pytest
import torch

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU the engine computes in bfloat16")
def test_rollouts_have_the_trainers_logprobs_after_each_update():
    train = runpy.run_path(str(EXAMPLES / "reinforce.py"))["train"]
    reports = list(train(steps=3, group=3, new_tokens=3, learning_rate=0.0003))
    assert max(report.mismatch for report in reports) < 1e-3
    assert min(report.change for report in reports) > 0.05  # An engine that kept its old weights would be off by this.
