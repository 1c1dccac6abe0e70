"""Choose the device, and say what it has room for."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from autodeploy.errors import ConfigError


def choose_device(setting: str) -> torch.device:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if setting == "cpu" or (setting == "auto" and not count):
        return torch.device("cpu")
    index = int(setting.partition(":")[2] or (torch.cuda.current_device() if count else 0))
    if index >= count:
        cause = f"torch sees {count} GPUs" if torch.version.cuda else "this build of torch has no CUDA"
        raise ConfigError(f"device is {setting}, but {cause}. Set it to auto or cpu, or make that GPU available.")
    return torch.device("cuda", index)


def choose_devices(setting: str, ranks: int) -> list[torch.device]:
    """One for each rank on this machine: GPUs in a row, from the one that the setting names, or else the first."""
    if (first := choose_device(setting)).type == "cpu":
        return [first] * ranks
    start = first.index if ":" in setting else 0
    count = torch.cuda.device_count()
    if start + ranks > count:
        raise ConfigError(
            f"{ranks} ranks need a GPU each from cuda:{start} on, but torch sees {count} on this machine. "
            "Lower world_size, span machines with torchrun, or set device to cpu."
        )
    return [torch.device("cuda", start + rank) for rank in range(ranks)]


def free_memory(device: torch.device) -> int | None:
    """None on a CPU, where the cache has a modest cap instead."""
    if device.type != "cuda":
        return None
    with running_on(device):  # on a full GPU, even asking fails
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]


@contextmanager
def running_on(device: torch.device) -> Iterator[None]:
    """Make `device` the current one, and explain running out of its memory."""
    try:
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            yield
    except RuntimeError as error:
        # Only torch's allocator has a class for it. The CUDA runtime, cuBLAS and the driver say it in words.
        said = re.search("out of memory|CUBLAS_STATUS_ALLOC_FAILED|CUDA_ERROR_OUT_OF_MEMORY", str(error))
        if not (said or isinstance(error, torch.OutOfMemoryError)):
            raise
        raise ConfigError(
            f"{device} ran out of memory. Lower kv_cache_config.free_gpu_memory_fraction or max_num_tokens, "
            "or stop other programs that use it."
        ) from error
