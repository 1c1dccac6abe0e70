"""How a request names its adapter."""

import os
from dataclasses import dataclass
from reprlib import repr as brief

from autodeploy.errors import RequestError

ADAPTER = "adapter"  # Under this name, a sequence's extras have the digest of its adapter.


@dataclass(frozen=True)
class LoRARequest:
    """A PEFT adapter's folder or hub id. Without one, the name must be among the setting `lora_modules`.

    The adapter's contents tell it from others, so its number is not used. A folder whose files have changed is read
    again. With `load_inplace` it is read again in any case, as is a hub id.
    """

    lora_name: str
    lora_int_id: int = 1
    lora_path: str | os.PathLike[str] = ""
    load_inplace: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.lora_name, str) or not isinstance(self.lora_path, str | os.PathLike):
            given = f"{brief(self.lora_name)} and {brief(self.lora_path)}"
            raise RequestError(f"An adapter's name and path must be strings, not {given}.", "lora_request")
