"""A generated kernel's index expressions mean what integers would."""

from hypothesis import given
from hypothesis import strategies as st

from autodeploy.custom_ops.generated.indices import Index, Variable, ravel, unravel

THREADS = 60
THREAD = Index.of(Variable("thread", THREADS))


def evaluate(expression, thread):
    """Python and C divide alike only where nothing is negative, so a negative dividend fails."""

    class Natural(int):
        def __truediv__(self, divisor):
            assert self >= 0
            return Natural(int(self) // divisor)

        def __add__(self, other):
            return Natural(int(self) + other)

        def __mod__(self, divisor):
            assert self >= 0
            return Natural(int(self) % divisor)

        def __rmul__(self, other):
            return Natural(int(self) * other)

    return eval(str(expression), {"thread": Natural(thread)})


STAGES = st.lists(st.tuples(*(st.integers(low, 24) for low in (-9, -24, 1, -3))), min_size=1, max_size=3)


@given(STAGES, st.integers(-5, 200))
def test_sums_divisions_and_comparisons(stages, bound):
    def compute(index):
        for factor, offset, divisor, weight in stages:
            quotient, remainder = divmod(index * factor + offset, divisor)
            index = quotient * weight + remainder
        return index

    index = compute(THREAD)
    for thread in range(THREADS):
        assert index.smallest <= evaluate(index, thread) == compute(thread) <= index.largest
        assert evaluate(index.below(bound), thread) == (compute(thread) < bound)


@given(st.sampled_from([(480,), (1, 6, 80), (5, 1, 3, 32), (4, 5, 3, 8), (30, 8, 2)]), st.integers(0, 7))
def test_a_reshape_and_its_inverse_leave_no_division(shape, lane):
    flat = THREAD * 8 + lane
    assert ravel(unravel(flat, shape), shape) == flat
