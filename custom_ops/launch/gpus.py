"""The cards that a deployment can be planned for from any machine."""

from typing import NamedTuple

from autodeploy.custom_ops.launch.kernel import Gpu
from autodeploy.errors import ConfigError

_KIB = 2**10
_GIB = 2**30


class Card(NamedTuple):
    gpu: Gpu
    memory: int  # about what is free before a model loads, which is less than the card's name says


CARDS = {
    "T4": Card(Gpu(75, 40, 64 * _KIB), 14 * _GIB),
    "A100": Card(Gpu(80, 108, 163 * _KIB), 78 * _GIB),
    "A100-40GB": Card(Gpu(80, 108, 163 * _KIB), 38 * _GIB),
    "A10": Card(Gpu(86, 72, 99 * _KIB), 21 * _GIB),
    "A10G": Card(Gpu(86, 80, 99 * _KIB), 21 * _GIB),
    "A40": Card(Gpu(86, 84, 99 * _KIB), 44 * _GIB),
    "A6000": Card(Gpu(86, 84, 99 * _KIB), 47 * _GIB),
    "RTX3090": Card(Gpu(86, 82, 99 * _KIB), 23 * _GIB),
    "L4": Card(Gpu(89, 58, 99 * _KIB), 21 * _GIB),
    "L40": Card(Gpu(89, 142, 99 * _KIB), 44 * _GIB),
    "L40S": Card(Gpu(89, 142, 99 * _KIB), 44 * _GIB),
    "RTX4090": Card(Gpu(89, 128, 99 * _KIB), 23 * _GIB),
    "H100": Card(Gpu(90, 132, 227 * _KIB), 78 * _GIB),
    "H200": Card(Gpu(90, 132, 227 * _KIB), 139 * _GIB),
    "B200": Card(Gpu(100, 148, 227 * _KIB), 177 * _GIB),
    "B300": Card(Gpu(103, 148, 227 * _KIB), 267 * _GIB),
    "RTX5090": Card(Gpu(120, 170, 99 * _KIB), 30 * _GIB),
    "RTXPRO6000": Card(Gpu(120, 188, 99 * _KIB), 94 * _GIB),
}


def find_card(name: str) -> Card:
    """The card of this name, in any case and with any spaces or hyphens."""
    for known, card in CARDS.items():
        if _letters_and_digits(known) == _letters_and_digits(name):
            return card
    raise ConfigError(
        f"--gpu {name!r} is not a card that can be planned for. Take one of {', '.join(CARDS)}. "
        "For another, name one of its generation and give its size with --memory."
    )


def _letters_and_digits(name: str) -> str:
    return "".join(filter(str.isalnum, name)).upper()
