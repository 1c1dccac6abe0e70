from hypothesis import given
from hypothesis import strategies as st

from autodeploy.configs.registry import Reference
from autodeploy.tools.evaluation.scores import Score, judged

REFERENCE = Reference(task="t", scores={"acc": 0.5, "perplexity": 40}, samples=10_000, source="a paper")


def accuracy(value, samples):
    return judged(Score("t", "acc", value, 0.0, samples, higher_is_better=True), REFERENCE)


def perplexity(value, stderr):
    return judged(Score("t", "perplexity", value, stderr, 100, higher_is_better=False), REFERENCE)


def test_accuracy_may_fall_short_by_its_sampling_error():
    assert (accuracy(0.39, 100).passed, accuracy(0.38, 100).passed) == (True, False)  # the standard error is 0.05
    assert accuracy(0.9, 100).passed


def test_more_samples_than_the_reference_had_do_not_tighten_the_limit():
    assert accuracy(0.5, 10**6).limit == accuracy(0.5, 10_000).limit


def test_perplexity_fails_upwards_and_is_not_excused_by_a_huge_error():
    assert [perplexity(value, 0.1 * value).passed for value in (5, 50, 51)] == [True, True, False]
    assert perplexity(50_000, 90_000).passed is False
    assert perplexity(float("nan"), float("nan")).passed is False


def test_a_score_without_a_reference_or_an_error_is_not_judged():
    assert judged(Score("t", "f1", 0.1, 0.01, 100, higher_is_better=True), REFERENCE).passed is None
    assert (perplexity(41, None).reference, perplexity(41, None).passed) == (40, None)


def test_too_few_samples_are_no_pass():
    assert [accuracy(value, 2).passed for value in (0.0, 1.0)] == [None, None]
    assert "too few" in accuracy(0.5, 20).reason
    assert perplexity(40, 20).passed is None


def test_on_the_references_own_documents_only_rounding_is_excused():
    reference = REFERENCE.model_copy(update={"samples": 200, "all_documents": "same"})

    def passes(metric, value, documents):
        stderr = 0.2 * value
        return judged(Score("t", metric, value, stderr, 200, metric == "acc", documents), reference).passed

    assert [passes("perplexity", value, "same") for value in (42, 44)] == [True, False]
    assert [passes("acc", value, "same") for value in (0.46, 0.44)] == [True, False]
    assert passes("perplexity", 44, "other") and passes("acc", 0.44, "other")


@given(st.floats(0, 1), st.integers(1, 20_000), st.integers(1, 20_000))
def test_what_fails_on_few_samples_fails_on_many(value, some, others):
    if accuracy(value, min(some, others)).passed is False:
        assert accuracy(value, max(some, others)).passed is False
