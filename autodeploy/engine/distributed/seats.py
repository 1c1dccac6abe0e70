"""Which ranks this process starts, and on which devices."""

import os
from typing import NamedTuple

from autodeploy.configs.schema import Config
from autodeploy.errors import ConfigError


class Seat(NamedTuple):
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


def seats(config: Config) -> list[Seat]:
    from autodeploy.runtime.devices import (
        choose_devices,  # here, since a server's own process has no other need of torch
    )

    size = config.world_size
    rank = torchrun_rank(config)
    devices = choose_devices(config.device, size if rank is None else int(os.environ["LOCAL_WORLD_SIZE"]))
    own = dict(enumerate(devices)) if rank is None else {rank: devices[int(os.environ["LOCAL_RANK"])]}
    backend = "nccl" if devices[0].type == "cuda" else "gloo"
    return [Seat(index, size, str(device), backend, rank is not None) for index, device in own.items()]


class Join(NamedTuple):
    """The first message to a rank's process."""

    seat: Seat
    listener: int  # This is the descriptor of the socket at which the ranks meet.
