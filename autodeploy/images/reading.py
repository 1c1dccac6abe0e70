"""From what a user gives for an image to its pixels. An error's message is a clause, which the caller completes."""

import base64
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from io import BytesIO
from pathlib import Path
from reprlib import repr as brief
from typing import Any
from urllib.parse import unquote, urlsplit
from urllib.request import url2pathname

import numpy as np
from PIL import ExifTags, Image

from autodeploy.configs.schema import MultimodalConfig
from autodeploy.errors import RequestError
from autodeploy.model.vision.needs import MOST_PIXELS

# Pillow reads many more, some of them by running other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
_FROM_URL_ALPHABET = str.maketrans("-_", "+/")
_NOT_AN_IMAGE = "it is not a whole JPEG, PNG, WebP, GIF, BMP or TIFF file. Save it again as one of those"


@dataclass(frozen=True)
class Reader:
    settings: MultimodalConfig
    is_own: bool  # The user's own program may name any file or URL. A server's client may not.

    def contents(self, given: object) -> tuple[bytes | Image.Image, bytes]:
        """A file's bytes or a decoded image, and a digest of that."""
        if hasattr(given, "dtype") and hasattr(given, "shape"):
            given = _from_array(given)
        if isinstance(given, Image.Image):
            image = self.decode(given)
            digest = sha256(repr(image.size).encode())
            digest.update(image.tobytes())
            return image, digest.digest()
        data = self._bytes(given)
        return data, sha256(data).digest()

    def decode(self, contents: bytes | Image.Image) -> Image.Image:
        """In RGB, and turned as its EXIF tag says."""
        from transformers.image_utils import load_image

        most = self.settings.max_pixels or MOST_PIXELS
        try:
            image = _opened(contents)
            if image.width * image.height > most:
                raise Image.DecompressionBombError
            image.load()
            is_upright = image.getexif().get(ExifTags.Base.Orientation, 1) == 1
            if is_upright and image.mode == "RGB" and not image.has_transparency_data:
                return image  # load_image would only copy it, twice.
            if image.mode.startswith("I;16"):  # Converting it to RGB would make all but the darkest pixels white.
                image = image.convert("I").point(lambda level: level * (1 / 257))
            return load_image(_backed(image) if image.has_transparency_data else image)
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
            raise RequestError(f"it is {brief(given)}. Give a URL, a path, bytes, an array or a PIL image")
        scheme = given[:6].partition(":")[0].lower()
        if scheme == "data":
            return _read_data_url(given)
        if scheme in ("http", "https"):
            from autodeploy.images.download import download  # Its HTTP client is slow to import, and seldom needed.

            domains = self.settings.allowed_media_domains
            return download(given, None if self.is_own and not domains else domains)
        if not self.is_own:
            raise RequestError("its URL is not a data:, http: or https: one. Send it as a data: URL, in base64")
        return _read_file(Path(url2pathname(urlsplit(given).path) if scheme == "file" else given))


def pixels_of(contents: bytes | Image.Image) -> int:
    """By a file's header alone. A faulty one has none, and `Reader.decode` says why."""
    try:
        image = _opened(contents)
    except Exception:
        return 0
    return image.width * image.height


def _opened(contents: bytes | Image.Image) -> Image.Image:
    return Image.open(BytesIO(contents), formats=_FORMATS) if isinstance(contents, bytes) else contents


def _backed(image: Image.Image) -> Image.Image:
    """transformers drops transparency, which leaves nothing of a drawing in one colour. That gets a background."""
    rgba = image.convert("RGBA")
    colours = rgba.convert("RGB").getcolors(maxcolors=1)
    least_alpha, most_alpha = rgba.getchannel("A").getextrema()
    if colours is None or least_alpha == most_alpha:
        return image
    is_dark = rgba.convert("L").getpixel((0, 0)) < 128  # type: ignore[operator]
    backed = Image.alpha_composite(Image.new("RGBA", image.size, "white" if is_dark else "black"), rgba)
    backed.info["exif"] = image.getexif().tobytes()
    return backed


def _read_data_url(url: str) -> bytes:
    """Clients escape the text, use base64's alphabet for URLs, or leave out its padding."""
    header, _, text = url.partition(",")
    with suppress(ValueError):
        if header.lower().endswith(";base64"):
            return base64.b64decode(unquote(text).translate(_FROM_URL_ALPHABET) + "==")
    raise RequestError("its data: URL is not in base64. Begin it with data:image/png;base64, or the like")


def _from_array(array: Any) -> Image.Image:
    """NumPy's have their channels last, and torch's have them first."""
    if str(array.dtype).removeprefix("torch.") != "uint8":
        raise RequestError(f"its pixels are {array.dtype}. Give them as uint8, from 0 to 255")
    pixels = np.asarray(array.cpu() if hasattr(array, "cpu") else array)
    if pixels.ndim == 3 and pixels.shape[2] > 4:
        pixels = pixels.transpose(1, 2, 0)
    try:
        return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
    except (TypeError, ValueError, IndexError):
        raise RequestError(f"its shape is {tuple(array.shape)}. Give one picture, with up to 4 channels") from None


def _read_file(path: Path) -> bytes:
    try:
        return path.expanduser().read_bytes()
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise RequestError(f"{brief(str(path))} cannot be opened ({cause}). Check the path") from None
