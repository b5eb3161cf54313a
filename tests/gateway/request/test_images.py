"""From an image's file or URL to its pixels, or to a refusal or a note."""

import asyncio
import os
import random
import struct
import threading
import time
import zlib
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from PIL import Image

from draftmesh.model.checkpoint.chat_template import ChatTemplate
from draftmesh.v1.common_pb2 import ImageInput
from draftmesh.v1.gateway_pb2 import GenerateRequest
from gateway.errors import InvalidRequest
from gateway.preparers import Preparers
from gateway.request import images
from gateway.request.images import fetching, read_images
from gateway.request.images.decoding import FORMATS, BadImage, decode
from gateway.request.images.fetching import Fetcher
from gateway.request.images.kept import KeptImages
from gateway.request.images.resizing import tiled
from support.pictures import data_url, picture, saved
from support.preparers import close_preparers

PNG = saved(picture())
SQUARE = ImageInput(fit=ImageInput.FIT_SQUARE, side=16, token_side=8, before="<", after=">")


def colour_of(data):
    image = decode(data)
    assert image.mode == "RGB"
    return image.getpixel((0, 0))


def test_every_kind_of_pixel_becomes_the_colour_that_it_shows():
    red, blue = Image.new("RGB", (4, 4), "red"), Image.new("RGB", (4, 4), "blue")
    cases = [
        (saved(Image.new("L", (1, 1), 90)), (90, 90, 90)),
        (saved(Image.new("1", (4, 4), 1)), (255, 255, 255)),
        (saved(Image.fromarray(np.full((4, 4), 90 * 257, np.uint16))), (90, 90, 90)),
        (saved(Image.new("RGBA", (4, 4), (0, 0, 0, 0))), (255, 255, 255)),
        (saved(Image.new("RGBA", (4, 4), (0, 0, 0, 51)), "WEBP", lossless=True), (204, 204, 204)),
        (saved(Image.new("LA", (4, 4), (0, 51))), (204, 204, 204)),
        (saved(red.quantize()), (255, 0, 0)),
        (saved(red.quantize(), "GIF", transparency=0), (255, 255, 255)),
        (saved(red, transparency=(255, 0, 0)), (255, 255, 255)),
        (saved(red.convert("CMYK"), "JPEG", quality=100), (255, 0, 0)),
        (saved(red, "BMP"), (255, 0, 0)),
        (saved(red, "GIF", save_all=True, append_images=[blue]), (255, 0, 0)),
        (saved(red, save_all=True, append_images=[blue]), (255, 0, 0)),
        (saved(red, "MPO", save_all=True, append_images=[blue], quality=100), (254, 0, 0)),
    ]
    assert [colour_of(data) for data, _ in cases] == [colour for _, colour in cases]


def test_a_photograph_is_turned_upright():
    exif, upright = Image.Exif(), picture()
    exif[0x0112] = 6
    data = saved(upright.transpose(Image.Transpose.ROTATE_90), exif=exif)
    assert decode(data).tobytes() == upright.tobytes()
    assert decode(saved(upright, "JPEG", exif=b"Exif\0\0damaged")).size == upright.size


def claiming(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


@pytest.mark.parametrize("size", [(9000, 9000), (60_000, 60_000), (1, 2**31 - 1), (70_000, 1)])
def test_an_image_that_would_take_much_memory_is_refused_by_its_header(size):
    with pytest.raises(BadImage, match="too large"):
        decode(claiming(*size))


@pytest.mark.parametrize("kind", FORMATS)
def test_a_damaged_file_decodes_or_is_refused(kind):
    data, rng = saved(picture(), kind), random.Random(0)
    for cut in (0, 5, len(data) // 2):
        with pytest.raises(BadImage, match="damaged"):
            decode(data[:cut])
    for _ in range(100):
        damaged = bytearray(data)
        damaged[rng.randrange(len(data))] = rng.randrange(256)
        with suppress(BadImage):
            assert decode(bytes(damaged)).mode == "RGB"


@pytest.mark.parametrize("size", [(1, 1), (65_536, 1), (1, 65_536), (3000, 7), (900, 700)])
@pytest.mark.parametrize(
    "rule",
    [
        SQUARE,
        ImageInput(fit=ImageInput.FIT_TILES, side=16, longest_side=48, token_side=8),
        ImageInput(fit=ImageInput.FIT_NEAREST, min_pixels=1024, max_pixels=1280, token_side=8),
        ImageInput(fit=ImageInput.FIT_FILL, max_pixels=1280, token_side=8),
    ],
    ids=["square", "tiles", "nearest", "fill"],
)
def test_any_shape_gets_whole_tokens_within_the_limit(rule, size):
    tiles = tiled(Image.new("RGB", size), rule).tiles
    assert 1 <= len(tiles) <= 10
    for tile in tiles:
        assert 0 < 3 * 64 * tile.rows * tile.columns == len(tile.pixels) <= 3 * 1280


def test_a_data_url_may_be_spelt_in_several_ways():
    url = data_url(PNG)
    spellings = [
        url.rstrip("="),
        url.replace("+", "%2B"),
        url[:22] + url[22:].replace("+", "-").replace("/", "_"),
        url[:60] + "\r\n" + url[60:],
        url.replace("data:image/png;base64", "DATA:application/octet-stream;name=a;BASE64"),
    ]
    assert {Fetcher(()).get(each) for each in spellings} == {PNG}


class Mock(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        moves = {"/moved": "/image", "/loop": "/loop"}
        moves["/away"] = f"http://localhost:{self.server.server_port}/secret"
        self.send_response(302 if self.path in moves else 404 if self.path == "/none" else 200)
        self.send_header("location", moves.get(self.path, ""))
        self.end_headers()
        with suppress(OSError):
            while self.path in ("/endless", "/slow"):
                self.wfile.write(bytes(1 << 20 if self.path == "/endless" else 1))
                time.sleep(0.01 if self.path == "/slow" else 0)
            self.wfile.write(PNG)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def mock():
    with ThreadingHTTPServer(("127.0.0.1", 0), Mock) as server:
        server.paths, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_only_an_allowed_host_is_asked(mock):
    port, before = mock.server_port, len(mock.paths)
    for allowed, url in [
        ((), f"{mock.url}/secret"),
        (["localhost"], f"{mock.url}/secret"),
        (["localhost"], f"http://localhost@127.0.0.1:{port}/secret"),
        ([f"127.0.0.1:{port + 1}"], f"{mock.url}/secret"),
        (["127.0.0.1"], f"{mock.url}/away"),
    ]:
        with pytest.raises(BadImage, match="--allowed-media-domains"):
            Fetcher(allowed).get(url)
    assert mock.paths[before:] == ["/away"]
    for allowed in ("127.0.0.1", f"127.0.0.1:{port}"):
        assert Fetcher([allowed]).get(f"{mock.url}/moved") == PNG


def test_a_port_that_cannot_exist_is_refused():
    with pytest.raises(BadImage, match="malformed URL"):
        Fetcher(["127.0.0.1"]).get("http://127.0.0.1:99999/image")


def test_a_local_file_is_never_read(tmp_path):
    (path := tmp_path / "a.png").write_bytes(PNG)
    for url in (str(path), path.as_uri(), ""):
        with pytest.raises(BadImage, match="data: URL"):
            Fetcher(["localhost"]).get(url)


@pytest.mark.parametrize(
    ("path", "cause"), [("/loop", "redirects"), ("/none", "HTTP 404"), ("/endless", "20 MiB")]
)
def test_a_download_is_bounded(mock, path, cause):
    with pytest.raises(BadImage, match=cause):
        Fetcher(["127.0.0.1"]).get(mock.url + path)


def test_a_requests_downloads_share_one_time_limit(mock, monkeypatch):
    monkeypatch.setattr(fetching, "MAX_SECONDS", 0.2)
    fetcher = Fetcher(["127.0.0.1"])
    for path in ("/slow", "/image"):
        with pytest.raises(BadImage, match=r"fetched in 0\.2 s"):
            fetcher.get(mock.url + path)


def fetch_and_work(_, url):
    file, until = Fetcher(["127.0.0.1"]).get(url.decode()), time.process_time() + 0.1
    while time.process_time() < until:
        pass
    return file


def test_a_url_is_fetched_once_though_its_request_is_prepared_again(mock):
    preparers, before = Preparers(None), len(mock.paths)
    try:
        assert asyncio.run(preparers.run(fetch_and_work, f"{mock.url}/image".encode())) == PNG
    finally:
        close_preparers(preparers)
    assert mock.paths[before:] == ["/image"]


def turn(role, *files):
    attached = [{"data": data, "text_offset": 1} for data in files]
    return {"role": role, "content": "ab", "images": attached}


def contents(rule, *messages):
    request, marks = read_images(GenerateRequest(messages=messages), rule)
    return ["#".join(marks.split(message.content)[0]) for message in request.messages]


def test_a_bad_image_is_refused_only_where_the_client_can_take_it_back():
    with pytest.raises(InvalidRequest, match="image 2 of the last one is damaged"):
        contents(SQUARE, turn("user"), turn("assistant"), turn("user", PNG, b"x"))
    note = "a\n[image left out: it is damaged, or is none of PNG, JPEG, WEBP, GIF, BMP]\nb"
    history = [turn("user", b"x"), turn("assistant"), turn("tool", b"x"), turn("user", b"x")]
    assert contents(SQUARE, *history) == [note, "ab", note, note]
    assert contents(SQUARE, *history[:2], turn("user", PNG, PNG)) == [note, "ab", "a<#><#>b"]


def test_a_text_model_gets_a_note_unless_the_conversation_begins_with_the_image():
    with pytest.raises(InvalidRequest, match="not images"):
        contents(None, turn("system"), turn("user", PNG))
    note = "a\n[image left out: this model cannot read it]\nb"
    assert contents(None, turn("user"), turn("assistant"), turn("user", PNG))[-1] == note


@pytest.mark.parametrize(
    ("limit", "value"),
    [("MAX_IMAGES", 2), ("MAX_PIXEL_BYTES", 2000), ("_MAX_DECODED_PIXELS", 2 * 48 * 32)],
)
def test_past_a_requests_limits_the_oldest_images_are_left_out(monkeypatch, limit, value):
    monkeypatch.setattr(images, limit, value)
    found = contents(SQUARE, *[turn("tool", PNG)] * 4)
    assert ["left out" in each for each in found] == [True, True, False, False]
    with pytest.raises(InvalidRequest, match="fewer or smaller images"):
        contents(SQUARE, turn("user", PNG, PNG, PNG))


def test_a_scope_decodes_an_image_once_and_gets_the_same_tiles(monkeypatch):
    kept, decoded = KeptImages(), []
    monkeypatch.setattr(images, "decode", lambda *given: decoded.append(1) or decode(*given))
    monkeypatch.setattr(images, "_MAX_DECODED_PIXELS", 2 * 48 * 32)
    request = GenerateRequest(messages=[turn("tool", PNG)] * 3)

    def read(*sharing, rule=SQUARE):
        marked, marks = read_images(request, rule, (), *sharing)
        return [marks.split(message.content) for message in marked.messages]

    expected = read()
    assert [len(tiles) for _, tiles in expected] == [0, 1, 1]
    decoded.clear()
    assert read(kept, "a") == read(kept, "a") == expected and len(decoded) == 1
    assert read(kept, "b") == expected and len(decoded) == 2
    assert read(kept, "a", rule=ImageInput(side=8, token_side=8)) != expected


def test_a_kept_image_is_seen_by_other_preparers_until_it_is_overwritten():
    kept, keys = KeptImages(3000), [KeptImages.key(f"{n}", SQUARE, b"") for n in range(2000)]
    resized = [tiled(picture(seed=seed), SQUARE) for seed in range(7)]
    if not (child := os.fork()):
        kept.put(keys[0], resized[0], 0)
        os._exit(0)
    os.waitpid(child, 0)
    assert kept.get(keys[0]) == (resized[0], 0)
    for number, key in enumerate(keys):
        kept.put(key, resized[number % 7], number)
    found = {number: each for number, key in enumerate(keys) if (each := kept.get(key))}
    assert found == {number: (resized[number % 7], number) for number in range(1997, 2000)}
    kept.put(keys[0], tiled(picture(), ImageInput(side=64, token_side=8)), 0)
    assert kept.get(keys[0]) is None


def test_damaged_images_count_towards_a_requests_pixels(monkeypatch):
    monkeypatch.setattr(images, "_MAX_DECODED_PIXELS", 2 * 48 * 32)
    found = contents(SQUARE, *[turn("tool", PNG[: len(PNG) // 2])] * 3)
    assert ["damaged" in each for each in found] == [False, True, True]


def test_a_template_that_moves_images_leaves_no_mark_in_the_prompt():
    source = (
        "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for p in m.content if p.type == 'image' %}<image>{% endfor %}"
        "{% for p in m.content %}{{ p.text }}{% endfor %}{% endif %}{% endfor %}"
    )
    (rule := ImageInput(placeholder="<image>")).MergeFrom(SQUARE)
    request, marks = read_images(GenerateRequest(messages=[turn("user", PNG)]), rule)
    messages = [{"role": "user", "content": request.messages[0].content}]
    assert marks.split(marks.render(ChatTemplate(source, {}), messages, {}))[0] == ["a<", ">b"]
