import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModel

from autodeploy import ConfigError
from autodeploy.configs.schema import CudaGraphConfig
from autodeploy.runtime.encoder_batch import DUMMY, Bucket, Tokens, buckets, choose_bucket, pad_batch
from tests.helpers import deploy, random_tokens, save_model
from tests.tiny import tiny_config

LISTED = CudaGraphConfig(batch_sizes=[1, 4, 16], num_tokens=[8, 64], seq_lens=[16, 48])
CAPTURED = buckets(LISTED, max_batch_size=16, max_num_tokens=64, max_seq_len=48)


def lengths(batch):
    return [len(request.ids) for request in batch]


def test_buckets_with_fewer_tokens_than_requests_are_left_out():
    assert len(CAPTURED) == 3 * 2 * 2 - 2
    assert not [bucket for bucket in CAPTURED if bucket[:2] == (8, 16)]
    with pytest.raises(ConfigError, match="seq_lens has 48"):
        buckets(LISTED, 16, 64, max_seq_len=32)


@pytest.mark.parametrize(
    ("bucket", "expected"),
    [(Bucket(64, 4, 48), [48, 1, 1, 1]), (Bucket(8, 4, 16), [5, 1, 1, 1]), (Bucket(64, 1, 16), [16])],
)
def test_warm_up_is_one_long_request_and_dummies(bucket, expected):
    assert lengths(pad_batch([], bucket)) == expected


@given(st.lists(st.integers(1, 50), min_size=1, max_size=17))
def test_a_padded_batch_fits_its_bucket_and_is_no_longer_than_warm_up(sizes):
    batch = [Tokens([7] * size) for size in sizes]
    fitting = [
        bucket
        for bucket in CAPTURED
        if len(padded := lengths(pad_batch(batch, bucket))) == bucket.batch_size
        and sum(padded) <= bucket.num_tokens
        and max(padded) <= bucket.seq_len
    ]
    bucket = choose_bucket(batch, CAPTURED, pad=True)
    assert bucket == min(fitting, default=None)
    if bucket:
        assert pad_batch(batch, bucket) == batch + [DUMMY] * (bucket.batch_size - len(batch))
        assert max(sizes) <= max(lengths(pad_batch([], bucket)))


def test_without_padding_only_an_exact_fit_has_a_bucket():
    assert choose_bucket([Tokens([7] * 2)] * 4, CAPTURED, pad=False) == Bucket(8, 4, 16)
    assert choose_bucket([Tokens([7] * 2)] * 3, CAPTURED, pad=False) is None


@given(st.lists(st.integers(1, 512), min_size=1, max_size=16))
def test_the_default_buckets_hold_ordinary_batches(sizes):
    assert choose_bucket([Tokens([7] * size) for size in sizes], buckets(CudaGraphConfig(), 256, 16384, 512), pad=True)


def test_padding_does_not_change_a_result(tmp_path):
    save_model(tmp_path, tiny_config("bert", is_decoder=False, initializer_range=0.2), auto_class=AutoModel)
    llm = deploy(tmp_path)
    prompts = [random_tokens(length, length) for length in (33, 2, 9)]
    padded = llm._deployment.encoder.runner.run_eagerly([*map(Tokens, prompts)], Bucket(64, 16, 48), "mean", None)
    alone = torch.stack([llm.encode(prompt)[0].data for prompt in prompts])
    torch.testing.assert_close(padded[:3], alone, atol=1e-5, rtol=0)
