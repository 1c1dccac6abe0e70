import statistics
from dataclasses import replace
from itertools import pairwise

import pytest

from autodeploy.tools.benchmark.timeline import Timeline, summarize
from autodeploy.tools.benchmark.workload import Workload


def test_the_summary_of_known_timelines():
    summary = summarize([Timeline(1.0, [1.1, 1.2, 1.5], 10, 3), Timeline(2.0, [2.3, 3.0], 6, 2, is_follow_up=True)])
    assert summary["seconds"] == 2.0
    assert (summary["output_tokens_per_second"], summary["total_tokens_per_second"]) == (2.5, 10.5)
    assert summary["first_token_ms"] == pytest.approx({"mean": 200, "p50": 200, "p90": 280, "p99": 298})
    assert [summary["follow_up_ms"]["mean"], summary["inter_token_ms"]["p50"]] == pytest.approx([300, 300])
    assert summary["per_output_token_ms"]["mean"] == pytest.approx(450)
    assert summary["request_ms"]["mean"] == pytest.approx(750)


def test_arrivals_are_poisson_and_leave_the_prompts_alone():
    work = Workload(2000, range(1, 4), range(1, 4), rate=50)
    sessions = work.draw(range(99))
    gaps = [late.arrival - early.arrival for early, late in pairwise(sessions)]
    assert [statistics.mean(gaps), statistics.stdev(gaps)] == pytest.approx([0.02, 0.02], rel=0.1)
    assert [each.turns for each in sessions] == [each.turns for each in replace(work, rate=None).draw(range(99))]
