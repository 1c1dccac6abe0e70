"""From what a user gives for an image to its pixels. An error's message is a clause, which the caller completes."""

import base64
import binascii
from dataclasses import dataclass
from hashlib import sha256
from io import BytesIO
from pathlib import Path
from reprlib import repr as brief
from urllib.parse import urlsplit
from urllib.request import url2pathname

import numpy as np
from PIL import Image

from autodeploy.configs.schema import MultimodalConfig
from autodeploy.errors import RequestError
from autodeploy.model.vision.needs import MOST_PIXELS

# Pillow reads many more, some of them by running other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
_NOT_AN_IMAGE = "it is not a whole JPEG, PNG, WebP, GIF, BMP or TIFF file. Save it again as one of those"


@dataclass(frozen=True)
class Reader:
    settings: MultimodalConfig
    is_own: bool  # The user's own program may name any file or URL. A server's client may not.

    def contents(self, given: object) -> tuple[bytes | Image.Image, bytes]:
        """A file's bytes or a decoded image, and a digest of that."""
        if isinstance(given, np.ndarray) and given.dtype == np.uint8:
            given = Image.fromarray(given)
        if isinstance(given, Image.Image):
            image = self.decode(given)
            return image, sha256(repr(image.size).encode() + image.tobytes()).digest()
        data = self._bytes(given)
        return data, sha256(data).digest()

    def decode(self, contents: bytes | Image.Image) -> Image.Image:
        """In RGB, and turned as its EXIF tag says."""
        from transformers.image_utils import load_image

        most = self.settings.max_pixels or MOST_PIXELS
        try:
            image = Image.open(BytesIO(contents), formats=_FORMATS) if isinstance(contents, bytes) else contents
            if image.width * image.height > most:
                raise Image.DecompressionBombError
            if image.mode.startswith("I;16"):  # Converting it to RGB would make all but the darkest pixels white.
                image = image.convert("I").point(lambda level: level * (1 / 257))
            return load_image(image)
        except Image.DecompressionBombError:
            raise RequestError(
                f"it has more than {most:,} pixels. Scale it down, or raise multimodal_config.max_pixels"
            ) from None
        except Exception as error:  # Pillow's decoders have no common class for a damaged file.
            raise RequestError(_NOT_AN_IMAGE) from error

    def _bytes(self, given: object) -> bytes:
        if isinstance(given, bytes):
            return given
        if isinstance(given, Path):
            return _read_file(given)
        if not isinstance(given, str):
            raise RequestError(f"it is {brief(given)}. Give a URL, a path, bytes or a PIL image")
        scheme = given[:6].partition(":")[0].lower()
        if scheme == "data":
            return _read_data_url(given)
        if scheme in ("http", "https"):
            from autodeploy.images.download import download  # Its HTTP client is slow to import, and seldom needed.

            domains = self.settings.allowed_media_domains
            return download(given, None if self.is_own and not domains else domains)
        if not self.is_own:
            raise RequestError("its URL is not a data:, http: or https: one. Send it as data:image/png;base64,...")
        return _read_file(Path(url2pathname(urlsplit(given).path) if scheme == "file" else given))


def _read_data_url(url: str) -> bytes:
    try:
        return base64.b64decode(url.partition(";base64,")[2])
    except (binascii.Error, ValueError):
        raise RequestError("its data: URL is not in base64. Write it as data:image/png;base64,...") from None


def _read_file(path: Path) -> bytes:
    try:
        return path.expanduser().read_bytes()
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise RequestError(f"{brief(str(path))} cannot be opened ({cause}). Check the path") from None
