import pytest

from autodeploy.engine import deployment
from autodeploy.engine.distributed.placement import Placement
from autodeploy.engine.distributed.ranks import Ranks


class Borrowed:
    """Ranks that outlive the LLM that uses them. Starting a process takes far longer than loading a tiny model."""

    def __init__(self, ranks):
        self.call, self.run, self.result, self.check = ranks.call, ranks.run, ranks.result, ranks.check

    def close(self):
        pass


@pytest.fixture(scope="module")
def ranks():
    """Gives the ranks for a world_size, which every LLM of that size in the module then uses."""
    started = {}

    def of_size(size, device="cpu", backend="gloo"):
        if size not in started or started[size].error:
            started[size] = Ranks([Placement(rank, size, device, backend, False) for rank in range(size)])
        return started[size]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(deployment, "_start_ranks", lambda config: lend(started.get(config.world_size)))
        yield of_size
    for each in started.values():
        each.close()


def lend(ranks):
    return ranks and Borrowed(ranks)
