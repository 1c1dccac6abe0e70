from array import array

from hypothesis import given
from hypothesis import strategies as st

from autodeploy import SamplingParams
from autodeploy.scheduling.hashing import extend_hashes
from autodeploy.scheduling.sequence import HashKey, Sequence

BLOCKS = 100
TOKENS = list(range(32 * BLOCKS))


def hashes(tokens=TOKENS, keys=(), salt=b"", steps=(BLOCKS,)):
    sequence = Sequence(0, array("I", tokens), SamplingParams(), 4000, hash_keys=keys)
    for columns in steps:
        extend_hashes(sequence, columns, 32, salt)
    return sequence.hashes


@given(st.integers(0, len(TOKENS) - 1), st.sampled_from(["token", "key", "salt"]))
def test_remembered_runs_give_the_same_hashes_and_never_another_prompts(position, change):
    usual = hashes()
    changes = {
        "token": {"tokens": [*TOKENS[:position], 9999, *TOKENS[position + 1 :]]},
        "key": {"keys": (HashKey(position, b"picture"),)},
        "salt": {"salt": b"tenant"},
    }
    changed = hashes(**changes[change])
    assert changed == hashes(**changes[change], steps=range(BLOCKS + 1))  # One block at a time is never remembered.
    same = 0 if change == "salt" else position // 32
    assert changed[:same] == usual[:same]
    assert not set(changed[same:]) & set(usual)
