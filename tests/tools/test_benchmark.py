import pytest

from autodeploy.tools.benchmark import Timeline, summarize


def test_the_summary_of_known_timelines():
    summary = summarize([Timeline(10, 1.0, [1.1, 1.2, 1.5]), Timeline(6, 2.0, [2.3, 3.0])])
    assert summary["seconds"] == 2.0
    assert (summary["output_tokens_per_second"], summary["total_tokens_per_second"]) == (2.5, 10.5)
    assert summary["first_token_ms"] == pytest.approx({"mean": 200, "p50": 200, "p90": 280, "p99": 298})
    assert summary["inter_token_ms"]["p50"] == pytest.approx(300)
    assert summary["request_ms"]["mean"] == pytest.approx(750)
