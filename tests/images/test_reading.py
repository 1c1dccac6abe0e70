"""Pictures as people have them, and where a server's client may fetch them from."""

import base64
import textwrap
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO
from urllib.parse import quote

import numpy as np
import pytest
import torch
from PIL import Image
from transformers.image_utils import load_image

from autodeploy.configs.schema import MultimodalConfig
from autodeploy.errors import RequestError
from autodeploy.images import download
from autodeploy.images.reading import Reader
from tests.tiny_vision import data_url, picture, saved

PNG = saved(picture(0))


def read(given, is_own=False, **settings):
    reader = Reader(MultimodalConfig(**settings), is_own)
    return reader.decode(reader.contents(given)[0])


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return saved(picture(0), "JPEG", exif=exif)


FILES = {
    "turned": turned(),
    "transparent": saved(Image.merge("RGBA", [*picture(0).split(), picture(1).convert("L")])),
    "grey": saved(picture(0).convert("L")),
    "palette": saved(picture(0).convert("P")),
    "cmyk": saved(picture(0).convert("CMYK"), "JPEG"),
    "webp": saved(picture(0), "WEBP"),
}


@pytest.mark.parametrize("kind", FILES)
def test_every_way_of_giving_a_file_has_transformers_pixels(kind, tmp_path):
    path = tmp_path / "a picture"
    path.write_bytes(FILES[kind])
    expected = load_image(str(path))
    assert expected.size == ((28, 40) if kind == "turned" else (40, 28))
    for given in (data_url(FILES[kind]), FILES[kind], path, str(path), path.as_uri(), Image.open(BytesIO(FILES[kind]))):
        assert np.array_equal(read(given, is_own=True), expected)


@pytest.mark.parametrize("mode", ["RGBA", "LA"])
@pytest.mark.parametrize("ink", ["black", "white"])
def test_a_drawing_that_is_all_in_its_transparency_is_not_lost(mode, ink):
    strokes = picture(0).convert("L")
    drawing = Image.new(mode, strokes.size, ink)
    drawing.putalpha(strokes)
    seen = np.array(read(saved(drawing)))[..., 0]
    assert np.array_equal(255 - seen if ink == "black" else seen, strokes)


def test_arrays_and_every_spelling_of_base64_give_the_same_pixels():
    pixels = np.array(picture(0))
    text = base64.b64encode(PNG + bytes((1 - len(PNG)) % 3)).decode()
    assert {"+", "/", "="} <= set(text)
    spellings = [quote(text), text.rstrip("="), text.replace("+", "-").replace("/", "_"), textwrap.fill(text)]
    urls = [f"data:image/png;base64,{each}" for each in spellings] + [f"DATA:image/png;BASE64,{text}"]
    for given in (*urls, pixels, pixels.transpose(2, 0, 1), torch.tensor(pixels).permute(2, 0, 1)):
        assert np.array_equal(read(given), pixels)


def test_sixteen_bit_grey_is_scaled_and_not_clipped():
    grey = np.array(picture(0).convert("L"))
    deep = saved(Image.fromarray(grey.astype(np.uint16) * 257))
    assert np.abs(np.array(read(deep), int)[..., 0] - grey).max() <= 1


@pytest.mark.parametrize(
    ("given", "says"),
    [
        (data_url(PNG[: len(PNG) // 2]), "not a whole JPEG"),
        (data_url(b"<svg/>"), "not a whole JPEG"),
        (data_url(saved(picture(0), "EPS")), "not a whole JPEG"),
        ("data:image/png;base64,abcde", "not in base64"),
        (data_url(saved(Image.new("1", (2000, 2000)))), "more than 1,000,000 pixels"),
        (base64.b64encode(PNG).decode(), "not a data:"),
        (7, "Give a URL"),
        (np.zeros((9, 9, 3)), "Give them as uint8"),
        (np.zeros((2, 3, 9, 9), np.uint8), "Give one picture"),
    ],
    ids=range(9),
)
def test_a_bad_picture_is_refused_with_its_cause(given, says):
    with pytest.raises(RequestError, match=says):
        read(given, max_pixels=1_000_000)


def test_a_client_cannot_name_a_local_file(tmp_path):
    path = tmp_path / "private.png"
    path.write_bytes(PNG)
    for given in (str(path), path.as_uri()):
        with pytest.raises(RequestError, match="not a data:"):
            read(given)


@pytest.fixture(scope="module")
def site():
    """A web server of our own, which is 127.0.0.1 and, as another host, localhost."""
    asked = []
    done = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            away = f"http://localhost:{self.server.server_port}/elsewhere"
            target = {"/moved": "/picture", "/away": away, "/loop": "/loop"}.get(self.path)
            self.send_response(302 if target else 404 if self.path == "/missing" else 200)
            self.send_header("Location", target or "")
            self.end_headers()
            with suppress(OSError):
                self.wfile.write(PNG * (10 if self.path == "/large" else 1))
                if self.path == "/endless":
                    done.wait()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", asked
        done.set()
        server.shutdown()


def test_a_client_may_fetch_only_from_the_allowed_hosts(site):
    url, asked = site
    with pytest.raises(RequestError, match="not in multimodal_config"):
        read(f"{url}/never")
    assert np.array_equal(read(f"{url}/moved", allowed_media_domains=["127.0.0.1"]), picture(0))
    with pytest.raises(RequestError, match="localhost is not in"):
        read(f"{url}/away", allowed_media_domains=["127.0.0.1"])
    assert not {"/never", "/elsewhere"} & set(asked)


@pytest.mark.parametrize(
    ("path", "says"), [("large", "larger than"), ("endless", "took over"), ("loop", "redirects"), ("missing", "404")]
)
def test_a_download_has_limits(site, monkeypatch, path, says):
    monkeypatch.setattr(download, "MOST_BYTES", 2 * len(PNG))
    if path == "endless":
        monkeypatch.setattr(download, "SECONDS", 0.2)
    with pytest.raises(RequestError, match=says):
        read(f"{site[0]}/{path}", allowed_media_domains=["127.0.0.1"])
