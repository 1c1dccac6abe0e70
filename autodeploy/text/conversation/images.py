"""Images in a conversation. Each is a secret label in its message's text, so that every repair keeps it in place."""

import re
import secrets
from collections.abc import Iterable
from typing import Any

_PREFIX = f"q{secrets.token_hex(12)}q"
_LABEL = re.compile(f"({_PREFIX}[0-9a-f]{{16}})")

IMAGE_PART = {"type": "image"}  # This is how templates know an image.


def image_of(part: object) -> object | None:
    """What a content part gives for an image, in the form of OpenAI's two APIs, of vLLM or of transformers."""
    match part:
        case {"type": "image_url" | "input_image", "image_url": {"url": given} | given}:
            return given
        case {"type": "image_pil", "image_pil": given}:
            return given
        case {"type": "image", **rest}:
            return next((rest[key] for key in ("image", "url", "path") if key in rest), None)
    return None


def new_label() -> str:
    return _PREFIX + secrets.token_hex(8)


def labels_in(text: str) -> list[str]:
    return _LABEL.findall(text)


def with_image_parts(parts: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """Text parts, cut apart at their labels."""
    pieces = [piece for part in parts for piece in _LABEL.split(part["text"]) if piece]
    return [dict(IMAGE_PART) if _LABEL.fullmatch(piece) else {"type": "text", "text": piece} for piece in pieces]


def spelled(text: str, spelling: str) -> str:
    return _LABEL.sub(lambda _: spelling, text)
