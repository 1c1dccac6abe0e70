"""Find the quantised weights among a checkpoint's keys. Each takes several tensors, and stands under one key."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from torch import Tensor

from autodeploy.custom_ops.quantized.scheme import Scheme
from autodeploy.errors import CheckpointError
from autodeploy.model.formats.config import Quantization
from autodeploy.model.formats.weight_format import REMEDY, Tensors, WeightFormat

# A key with one of these endings shows a quantised weight, whose own key has the other ending.
_SIGNS = {
    ".qweight": ".weight",
    ".qzeros": ".weight",
    ".weight_packed": ".weight",
    ".weight_scale": ".weight",
    ".weight_scale_2": ".weight",
    "proj_packed": "proj",
    "proj_blocks": "proj",
    "_scale_inv": "",
}
# A model's own parameters may end in these too. They count only where the config's format has such a key and codes.
_DOUBTFUL_SIGNS = {"proj_scale": "proj", ".scale": ".weight", ".qscale_weight": ".weight"}


@dataclass(frozen=True)
class StoredWeight:
    format: WeightFormat | None  # This is None if the config does not account for the weight.
    keys: dict[str, str]  # These are its tensors in the files, by their roles.
    fault: str | None  # This says why it cannot be read. It matters only if the model needs the weight.

    def checked_format(self) -> WeightFormat:
        if self.fault or not self.format:
            raise CheckpointError(f"{self.fault}. {REMEDY}")
        return self.format

    def pack(self, load: Callable[[str], Tensor]) -> tuple[Tensor, Scheme]:
        stored = self.checked_format()
        parts, scheme = stored.unpack(Tensors(self.keys, load, stored.name))
        return parts.packed(), scheme


def stored_weights(keys: Collection[str], quantization: Quantization | None) -> dict[str, StoredWeight]:
    """By the key that each would have if it were not quantised."""
    found = {}
    for weight, sign in _with_signs(keys, _DOUBTFUL_SIGNS).items():
        stored = _stored_weight(weight, sign, keys, quantization)
        if not stored.fault and sign in stored.keys.values():
            found[weight] = stored
    for weight, sign in _with_signs(keys, _SIGNS).items():
        found[weight] = _stored_weight(weight, sign, keys, quantization)
    return found


def _with_signs(keys: Collection[str], signs: dict[str, str]) -> dict[str, str]:
    return {key.removesuffix(end) + plain: key for key in keys for end, plain in signs.items() if key.endswith(end)}


def plain_keys(keys: Collection[str], stored: dict[str, StoredWeight]) -> set[str]:
    """The keys that the checkpoint would have if it were not quantised."""
    return {*keys}.difference(*(weight.keys.values() for weight in stored.values())) | stored.keys()


def _stored_weight(weight: str, sign: str, keys: Collection[str], quantization: Quantization | None) -> StoredWeight:
    module = weight.removesuffix(".weight")
    stored = quantization.format_of(module) if quantization else None
    if not stored:
        fault = f"{sign} belongs to a quantised weight, which quantization_config does not describe"
        return StoredWeight(None, {"sign": sign}, fault)
    found: dict[str, str] = {}
    missing = []
    for role, template in (stored.required() | stored.optional()).items():
        spellings = template.format(weight=weight, module=module).split("|")
        if present := [key for key in spellings if key in keys]:
            found[role] = present[0]
        elif role in stored.required():
            missing.append(" or ".join(spellings))
    if missing:
        return StoredWeight(stored, found, f"The weights have {sign} but lack {missing[0]}, which {stored.name} needs")
    return StoredWeight(stored, found, None)
