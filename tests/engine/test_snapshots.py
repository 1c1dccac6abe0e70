import pickle
import tracemalloc
from dataclasses import asdict, replace

from autodeploy.core.outputs import CompletionOutput, RequestOutput
from autodeploy.engine.snapshots import as_it_stands


def running(length):
    return RequestOutput("0", None, [1], None, [CompletionOutput(0, "a", [7] * length, [{}] * length)])


def test_a_snapshot_stays_as_it_was_and_acts_as_a_plain_output():
    whole = running(2)
    [snapshot] = as_it_stands(whole).outputs
    [growing] = whole.outputs
    growing.token_ids.append(8)
    growing.logprobs.append({})
    growing.text = "ab"
    [plain] = running(2).outputs
    assert plain == snapshot == replace(snapshot) == pickle.loads(pickle.dumps(snapshot)) == plain
    assert snapshot != growing
    assert (repr(snapshot), asdict(snapshot)) == (repr(plain), asdict(plain))


def test_a_snapshot_of_30_000_tokens_copies_none_of_them():
    whole = running(30_000)
    tracemalloc.start()
    try:
        as_it_stands(whole)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 30_000
