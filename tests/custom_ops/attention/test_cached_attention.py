import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from autodeploy.custom_ops.attention import cached_attention as module
from tests.custom_ops.attention.attention_cases import Batch, Layer

sequences = st.tuples(st.integers(1, 20), st.integers(0, 40)).map(lambda pair: (pair[0], sum(pair)))


@given(
    group=st.sampled_from([1, 3]),
    kv_heads=st.sampled_from([1, 2]),
    window=st.sampled_from([0, 1, 5, 16]),
    softcap=st.sampled_from([0.0, 3.0]),
    sinks=st.sampled_from([None, torch.float32]),
    tokens_per_block=st.sampled_from([1, 4, 128]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
    values=st.sampled_from([{}, {}, {"value_dim": 12}, {"value_dim": 12, "joined": True}]),
    mask=st.sampled_from([{}, {}, {"chunk": 6}, {"chunk": 16}, {"two_way": True}]),
    drafts=st.sampled_from([0, 7]),
    sequences=st.lists(sequences, min_size=1, max_size=4),
    most_queries=st.sampled_from([1, 7, 256]),
)
def test_reference_is_the_textbook_formula(group, kv_heads, sequences, most_queries, values, mask, drafts, **options):
    batch = Batch(Layer(group * kv_heads, kv_heads, 16, **values, **mask, **options), sequences, drafts=drafts)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "_MOST_QUERIES", most_queries)
        batch.check(batch.run())


@pytest.mark.parametrize("softcap", [0.0, 5.0])
def test_long_prompt_never_holds_all_its_scores(softcap, monkeypatch):
    monkeypatch.setattr(module, "_MOST_SCORES", 1 << 15)
    batch = Batch(Layer(2, 1, 16, softcap=softcap, dtype=torch.float32), [(700, 700)])
    with torch.profiler.profile(profile_memory=True) as profile:
        result = batch.run()
    batch.check(result)
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) < 700 * 700


def test_schema_and_fake_agree_with_the_reference():
    batch = Batch(Layer(4, 2, 16, dtype=torch.float32), [(1, 9), (5, 7)])
    batch.cache.nan_to_num_()
    options = {**batch.options, "backend": "torch"}
    torch.library.opcheck(
        module.cached_attention, (*batch.tensors, None), options, test_utils=("test_schema", "test_faketensor")
    )
