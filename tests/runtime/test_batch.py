import pytest
from hypothesis import given
from hypothesis import strategies as st

from autodeploy import ConfigError
from autodeploy.configs.schema import CudaGraphConfig
from autodeploy.core.step import Step
from autodeploy.runtime.batch import BatchLayout, decode_shape, mixed_shape
from autodeploy.runtime.buckets import Buckets

BATCH, TOKENS = 12, 600


@st.composite
def steps(draw):
    lengths = sorted(draw(st.lists(st.just(1) | st.integers(1, 50), min_size=1, max_size=BATCH)), key=lambda n: n > 1)
    return Step(
        slots=draw(st.permutations(range(BATCH)))[: len(lengths)],
        starts=[draw(st.integers(0, 999)) for _ in lengths],
        lengths=lengths,
        tokens=list(range(1, sum(lengths) + 1)),
        sampled=sorted(draw(st.sets(st.integers(0, len(lengths) - 1)))),
    )


@given(steps())
def test_a_packed_step_says_what_the_step_says(step):
    buckets, layout = Buckets(CudaGraphConfig(), BATCH, TOKENS), BatchLayout(BATCH)
    shape = buckets.shape(step)
    assert shape in buckets.shapes()
    assert layout.size(shape) <= layout.size(mixed_shape(TOKENS, BATCH))
    batch = {name: view.tolist() for name, view in layout.views(layout.pack(step, shape), shape).items()}

    spans = [span for span in batch["decodes"] + batch["prefills"] if span[2]]
    assert [(slot, end - count, count) for slot, _, count, end in spans] == [
        *zip(step.slots, step.starts, step.lengths, strict=True)
    ]
    for slot, row, count, end in spans:
        assert batch["slots"][row : row + count] == [slot] * count
        assert batch["positions"][row : row + count] == list(range(end - count, end))
    assert batch["tokens"][: len(step.tokens)] == step.tokens
    assert set(batch["slots"][len(step.tokens) :] + batch["sampled_slots"][len(step.sampled) :]) <= {BATCH}
    for index, span in enumerate(step.sampled):
        slot, row, count, end = spans[span]
        sampled = [batch[name][index] for name in ("logit_rows", "sampled_slots", "sampled_positions")]
        assert sampled == [row + count - 1, slot, end - 1]


def decoding(count):
    return Step(slots=list(range(count)), tokens=[0] * count)


def test_a_step_is_padded_only_up_to_a_captured_size():
    buckets = Buckets(CudaGraphConfig(batch_sizes=[4, 1]), BATCH, TOKENS)
    assert [buckets.shape(decoding(count)) for count in (1, 3, 5)] == [decode_shape(size) for size in (1, 4, 5)]
    unpadded = Buckets(CudaGraphConfig(enable_padding=False), BATCH, TOKENS)
    assert unpadded.shape(decoding(3)) == decode_shape(3)


def test_a_bucket_that_no_step_can_reach_is_refused():
    with pytest.raises(ConfigError, match="batch_sizes has 16"):
        Buckets(CudaGraphConfig(batch_sizes=[16]), BATCH, TOKENS)
