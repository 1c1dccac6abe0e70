"""Which ranks this process starts, and on which devices."""

import os
from typing import NamedTuple

from autodeploy.configs.schema import Config
from autodeploy.errors import ConfigError


class Placement(NamedTuple):
    """Where one rank runs, and how it reaches the others."""

    rank: int
    world_size: int
    device: str
    backend: str  # of torch.distributed
    by_torchrun: bool  # other processes start the other ranks


def torchrun_rank(config: Config) -> int | None:
    """This process's rank, if torchrun has started one process for each."""
    processes = int(os.environ.get("WORLD_SIZE", 1)) if "TORCHELASTIC_RUN_ID" in os.environ else 1
    if 1 in (processes, config.world_size):
        return None
    if processes != config.world_size:
        raise ConfigError(
            f"world_size is {config.world_size}, but torchrun has started {processes} processes. Make them equal."
        )
    return int(os.environ["RANK"])


def local_placements(config: Config) -> list[Placement]:
    """The ranks that this process starts: all of them, or under torchrun only its own."""
    # It is imported here, since a server's own process has no other need of torch.
    from autodeploy.runtime.devices import choose_devices

    size = config.world_size
    rank = torchrun_rank(config)
    if rank is None:
        devices = choose_devices(config.device, size)
        own = dict(enumerate(devices))
    else:
        devices = choose_devices(config.device, int(os.environ["LOCAL_WORLD_SIZE"]))
        own = {rank: devices[int(os.environ["LOCAL_RANK"])]}
    backend = "nccl" if devices[0].type == "cuda" else "gloo"
    return [Placement(index, size, str(device), backend, rank is not None) for index, device in own.items()]


class Join(NamedTuple):
    """The first message to a rank's process."""

    placement: Placement
    listener: int  # This is the descriptor of the socket at which the ranks meet.
