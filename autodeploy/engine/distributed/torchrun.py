"""torchrun runs the same program once for each rank. Only rank 0's goes on to use the model."""

import sys

from autodeploy.configs.schema import Config
from autodeploy.engine.distributed.placement import local_placements, torchrun_rank
from autodeploy.engine.distributed.ranks import Ranks
from autodeploy.errors import AutoDeployError, ConfigError

_claimed = False


def follow(config: Config) -> None:
    """On torchrun's other ranks, work for rank 0 until it closes the model, then exit. Anywhere else, just return."""
    if not torchrun_rank(config):
        return
    ranks = Ranks(local_placements(config))
    try:
        ranks.result(None)
    except AutoDeployError:
        if ranks.processes[0].returncode:
            raise
    finally:
        ranks.close()
    sys.exit(0)


def claim(config: Config) -> None:
    """`follow`, for the caller that is about to start the model."""
    global _claimed
    follow(config)
    if torchrun_rank(config) == 0:
        if _claimed:
            raise ConfigError("torchrun's other ranks have gone to an earlier model. Start each in a job of its own.")
        _claimed = True
