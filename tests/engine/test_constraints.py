import threading
import time
from unittest.mock import Mock

from autodeploy.engine import constraints
from tests.server.running import eventually


def test_a_sequence_with_slow_masks_sits_out_while_a_thread_computes_the_next(monkeypatch):
    may_finish = threading.Event()

    def slow_masks(matchers):
        time.sleep(2 * constraints._SLOW_SECONDS)
        assert may_finish.wait(60)
        return ["mask"] * len(matchers)

    monkeypatch.setattr(constraints, "masks", slow_masks)
    held = constraints.Constraints()
    sequence = Mock(paused=False)
    held.add(sequence, Mock(advance=lambda token: False))
    may_finish.set()
    held.masks([sequence])
    assert sequence.paused

    # None of the engine's calls waits for the mask that is being computed.
    may_finish.clear()
    held.advance(sequence, 5)
    held.resume(idle=True)
    assert sequence.paused

    may_finish.set()
    eventually(lambda: held.resume(idle=True) or not sequence.paused)
    assert held.masks([sequence]) == {sequence: "mask"}
