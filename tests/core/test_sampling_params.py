import dataclasses
import enum
import math
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from autodeploy import RequestError, SamplingParams

FIELDS = [field.name for field in dataclasses.fields(SamplingParams)]
INVALID = {
    "max_tokens": [0, 2.5, "3", True],
    "min_tokens": [-1],
    "temperature": [-0.1, math.nan, math.inf, np.float32("inf"), 10**400, "hot", True],
    "top_p": [-0.1, 1.1],
    "top_k": [-2, 0.9],
    "min_p": [2],
    "seed": [1.5],
    "n": [0],
    "stop": ["", ["a", ""], [13], 13, b"a"],
    "stop_token_ids": [13, [-1], ["a"], "13", np.array(3)],
    "ignore_eos": ["false"],
    "logprobs": [-1, True],
    "logprob_token_ids": [5, [-1]],
    "prompt_logprobs": [-1],
    "allowed_token_ids": [[], [-1], 5],
    "bad_words": [[""], [5]],
    "repetition_penalty": [0, math.inf],
    "presence_penalty": [2.1],
    "frequency_penalty": [-2.1],
    "logit_bias": [[1], {-1: 0}, {"a": 0}, {1: 101}, {1: math.nan}],
    "skip_special_tokens": [2],
    "structured_outputs": ["a+", {}, {"regexp": "a"}, {"regex": "a", "choice": ["a"]}],
}


@pytest.mark.parametrize("name", FIELDS)
def test_an_invalid_value_is_refused_by_name(name):
    for value in INVALID[name]:
        with pytest.raises(RequestError, match=f"{name} must be"):
            SamplingParams(**{name: value})


def test_conflicting_lengths_are_refused():
    with pytest.raises(RequestError, match=r"min_tokens must be at most max_tokens \(4\), not 5"):
        SamplingParams(min_tokens=5, max_tokens=4)


@pytest.mark.parametrize(
    ("name", "remedy"),
    [("max_new_tokens", "Did you mean max_tokens"), ("beams", "fields are"), ("best_of", "Ask for n outputs")],
)
def test_an_unknown_field_is_refused(name, remedy):
    with pytest.raises(RequestError, match=remedy):
        SamplingParams(**{name: 3})


def test_values_become_plain_python():
    loose = SamplingParams(
        temperature=np.float16(0.5),
        top_k=np.int64(3),
        top_p=1,
        ignore_eos=np.True_,
        stop="end",
        stop_token_ids=np.array([1, 2]),
        logit_bias={"5": 1, np.int32(6): np.float32(-2)},
    )
    plain = {"temperature": 0.5, "top_k": 3, "top_p": 1.0, "ignore_eos": True, "stop": ("end",)}
    assert repr(loose) == repr(SamplingParams(**plain, stop_token_ids=(1, 2), logit_bias={5: 1.0, 6: -2.0}))


def test_a_field_may_be_changed_and_is_checked_then():
    params = SamplingParams(max_tokens=4)
    params.stop = "end"
    for name, value in ("top_p", 2), ("min_tokens", 5), ("max_token", 1):
        with pytest.raises(RequestError, match=name):
            setattr(params, name, value)
    assert params == SamplingParams(max_tokens=4, stop=["end"])


def test_none_is_unset_for_every_field():
    assert SamplingParams(**dict.fromkeys(FIELDS)) == SamplingParams()


values = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3)


@given(st.sampled_from(FIELDS), values | st.lists(values, max_size=2) | st.dictionaries(values, values, max_size=2))
def test_any_value_is_refused_or_survives_copying(name, value):
    try:
        params = SamplingParams(**{name: value})
    except RequestError as error:
        assert name in str(error)
    else:
        assert dataclasses.replace(params) == pickle.loads(pickle.dumps(params)) == params


def test_unset_fields_are_neutral_without_a_generation_config():
    neutral = {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0, "min_tokens": 0, "repetition_penalty": 1}
    assert SamplingParams().with_defaults({}) == SamplingParams(**neutral, presence_penalty=0, frequency_penalty=0)


@pytest.mark.parametrize(
    ("asked", "config", "expected"),
    [
        ({"top_p": 1}, {"temperature": 0.6, "top_p": 0.9, "top_k": None}, {"temperature": 0.6, "top_p": 1, "top_k": 0}),
        ({"temperature": 0}, {"temperature": 0.6, "do_sample": True}, {"temperature": 0}),
        ({}, {"temperature": 0.6, "do_sample": False}, {"temperature": 0}),
        ({"temperature": 0.7}, {"do_sample": False}, {"temperature": 0.7}),
        ({}, {"max_new_tokens": 9, "min_new_tokens": 2}, {"max_tokens": 9, "min_tokens": 2}),
        ({}, {"max_length": 20}, {"max_tokens": None}),
        ({"min_tokens": 12}, {"max_new_tokens": 9}, {"max_tokens": 12, "min_tokens": 12}),
        ({"max_tokens": 1}, {"min_new_tokens": 2}, {"max_tokens": 1, "min_tokens": 1}),
    ],
)
def test_the_request_wins_over_the_generation_config(asked, config, expected):
    params = SamplingParams(**asked).with_defaults(config)
    assert {name: getattr(params, name) for name in expected} == expected


def test_a_bad_generation_config_is_named_and_can_be_overridden():
    with pytest.raises(RequestError, match=r"generation_config\.json, top_p must be .* Set top_p in the request"):
        SamplingParams().with_defaults({"top_p": 90})
    assert SamplingParams(top_p=0.9).with_defaults({"top_p": 90}).top_p == 0.9


def test_an_enums_members_become_strings_that_any_process_can_read():
    colors = list(enum.Enum("Color", {"RED": "red"}, type=str))
    params = pickle.loads(pickle.dumps(SamplingParams(stop=colors, structured_outputs={"choice": colors})))
    assert params.stop == params.structured_outputs.choice == ("red",)


@pytest.mark.parametrize(
    ("fields", "param", "message"),
    [
        ({"top_p": 2}, "top_p", "top_p must be a number from 0 to 1, not 2."),
        (
            {"logit_bias": {1: 101}},
            "logit_bias",
            "Each value in logit_bias must be a number from -100 to 100, not 101.",
        ),
        (
            {"structured_outputs": {"choice": ["\ud800"]}},
            "structured_outputs.choice",
            r"Each of structured_outputs.choice must be a string of valid Unicode, not '\ud800'.",
        ),
        (
            {"structured_outputs": {"json_object": False}},
            "structured_outputs",
            "structured_outputs must be given exactly one of json, json_object, regex, choice, grammar, not [].",
        ),
    ],
)
def test_a_refusal_carries_its_field_to_any_process(fields, param, message):
    with pytest.raises(RequestError) as refusal:
        SamplingParams(**fields)
    error = pickle.loads(pickle.dumps(refusal.value))
    assert (error.param, str(error)) == (param, message)


def test_the_engines_copies_share_the_large_fields():
    params = SamplingParams(logit_bias={1: 2}, stop_token_ids=[3], seed=1)
    copy = params.with_defaults({}).unchecked(seed=2)
    assert copy.logit_bias is params.logit_bias
    assert copy.stop_token_ids is params.stop_token_ids
    assert (params.seed, copy.seed) == (1, 2)
