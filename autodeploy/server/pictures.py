"""A picture's cost has little to do with the size of its body: a file of 100 bytes can become 50 MB of pixels."""

from typing import cast

from autodeploy.engine.request import Request
from autodeploy.images.prompts import PICTURES
from autodeploy.model.vision.pictures import Placed


def has_pictures(body: object) -> bool:
    """Whether a conversation in any API's form has a part whose type names an image."""
    unseen = [body.get("messages"), body.get("input")] if isinstance(body, dict) else []
    while unseen:
        value = unseen.pop()
        if isinstance(value, list):
            unseen += (item for item in value if isinstance(item, dict))
        elif isinstance(value, dict):
            kind = value.get("type")
            if isinstance(kind, str) and "image" in kind:
                return True
            unseen += (value.get("content"), value.get("output"))
    return False


def picture_bytes(requests: list[Request]) -> int:
    """The server holds so many until the requests end, and so does the engine."""
    extras = (request.completions[0].sequence.extras for request in requests)
    return sum(placed.picture.nbytes for own in extras for placed in cast(list[Placed], own.get(PICTURES, [])))
