import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from autodeploy import AutoDeployError
from autodeploy.core.encoder_input import Tokens
from autodeploy.engine.encoding.batches import SharedBatches
from autodeploy.engine.encoding.facts import Wanted


class Engine:
    """Its result for a sequence is the first id, or NaN for 0. It runs a batch only when the test lets it."""

    def __init__(self, turns):
        self.batches = []
        self.entered = threading.Semaphore(0)
        self.turns = threading.Semaphore(turns)

    def run(self, sequences, wanted):
        self.batches.append(sequences)
        self.entered.release()
        self.turns.acquire()
        sign = -1 if wanted.normalize else 1
        return [np.float32([sign * sequence.ids[0] or np.nan]) for sequence in sequences]


@given(st.lists(st.tuples(st.lists(st.integers(1, 12), max_size=9), st.booleans()), max_size=6))
def test_every_request_gets_its_own_results_from_batches_within_the_limits(requests):
    engine = Engine(turns=100)
    batches = SharedBatches(engine.run, max_size=4, max_tokens=10, in_flight=2)

    def check(request):
        lengths, normalize = request
        rows = batches.submit([Tokens([length] * length) for length in lengths], Wanted(normalize=normalize)).result()
        assert [row[0] for row in rows] == [-length if normalize else length for length in lengths]

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(check, requests))
    for batch in engine.batches:
        assert len(batch) == 1 or (len(batch) <= 4 and sum(len(each.ids) for each in batch) <= 10)


def test_requests_share_batches_fail_alone_and_can_be_abandoned():
    engine = Engine(turns=0)
    batches = SharedBatches(engine.run, max_size=4, max_tokens=100, in_flight=2)
    large = batches.submit([Tokens([1])] * 1000, Wanted())
    assert engine.entered.acquire() and engine.entered.acquire()
    small = batches.submit([Tokens([2])], Wanted())
    overflowing = batches.submit([Tokens([0])], Wanted())
    engine.turns.release()
    engine.entered.acquire()
    assert [each.ids for each in engine.batches[2]] == [[2], [0]]
    large.cancel()
    engine.turns.release(1000)
    assert small.result()[0] == 2
    with pytest.raises(AutoDeployError, match="not finite"):
        overflowing.result()
    batches.submit([Tokens([3])], Wanted()).result()
    assert len(engine.batches) == 4
