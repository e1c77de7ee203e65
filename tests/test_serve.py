"""`serve` on loopback, through an HTTP client and a browser."""

import asyncio
import http.client
import io
import json
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import tifffile
from click.testing import CliRunner
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException

import kerasrecipes
from kerasrecipes.cli import main
from kerasrecipes.commands.serve.limits import DecodeLimiter, UploadBuffer
from kerasrecipes.commands.serve.server import start_server
from kerasrecipes.commands.serve.uploads import parse_upload
from kerasrecipes.images.decoder import ImageHeader

pytestmark = pytest.mark.usefixtures("in_tmp_path")

XSS_PAYLOAD = "<img src=x onerror=console.error(1)>"
FORM_HEADERS = {"Content-Type": "multipart/form-data; boundary=edge"}
FILE_PART = 'name="file"; filename="a.png"'


@pytest.fixture(scope="module")
def url(small_run):
    with start_server(small_run.folder, "127.0.0.1", 0, max_megabytes=1, allow_hosts=["proxy.invalid"]) as (url, _):
        yield url


def send_request(url, path, body=None, headers=None):
    with closing(http.client.HTTPConnection(url.removeprefix("http://"), timeout=30)) as connection:
        connection.request("GET" if body is None else "POST", path, body, headers or {})
        response = connection.getresponse()
        return response.status, response.read().decode()


def encode_png(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def test_concurrent_clients_each_get_the_output_of_predict(small_run, url, photos):
    (photos / "red/broken.png").write_bytes((photos / "red/0.png").read_bytes()[:300])
    command = ["predict", str(small_run.folder), "photos", "--json", "--top", "2", "--probabilities"]
    lines = {json.loads(line)["path"]: line for line in CliRunner().invoke(main, command).stdout.splitlines(True)}
    paths = [str(path) for path in Path("photos").glob("*/*")]
    with ThreadPoolExecutor(8) as pool:
        responses = pool.map(
            lambda path: send_request(url, f"/predict?top=2&probabilities&name={path}", Path(path).read_bytes()), paths
        )
    responses = dict(zip(paths, responses, strict=True))
    status, text = responses.pop(str(Path("photos/red/broken.png")))
    assert status == 400 and "broken.png is damaged" in text
    assert json.loads(lines.pop(str(Path("photos/red/broken.png"))))["error"] == json.loads(text)["error"]
    assert len(lines) == 36 and responses == {path: (200, line) for path, line in lines.items()}


@pytest.mark.parametrize(
    ("path", "body", "headers", "status", "message"),
    [
        ("/predict", b"", None, 400, "upload is empty"),
        ("/predict", b"photos/red/0.png", None, 400, "is not a JPEG"),
        ("/predict", b"", {"Content-Length": "5000000000"}, 413, "limit of 1 MB"),
        ("/predict", iter([bytes(400_000)] * 3), None, 413, "limit of 1 MB"),
        ("/predict", b"P5 9000 9000 255 ", None, 413, "81,000,000 pixels"),
        ("/predict", b"--", {"Content-Type": "multipart/form-data"}, 400, "Missing boundary"),
        ("/predict?tops=2", b"", None, 400, "The options are name, top"),
        ("/health", None, {"Host": "elsewhere.invalid"}, 400, "Invalid host"),
    ],
    ids=["empty", "text", "announced size", "chunks", "pixels", "form", "option", "another name"],
)
def test_bad_request_is_rejected_with_the_cause(url, path, body, headers, status, message):
    actual_status, text = send_request(url, path, body, headers)
    assert actual_status == status and message in text and send_request(url, "/health")[0] == 200


def encode_form(*parts):
    """Each part is the parameters of its Content-Disposition, and its content."""
    encoded = (f"--edge\r\nContent-Disposition: form-data; {names}\r\n\r\n".encode() + data for names, data in parts)
    return b"\r\n".join([*encoded, b"--edge--\r\n"])


def test_form_with_one_file_is_answered_as_a_plain_body(url, photos):
    content = (photos / "red/0.png").read_bytes()
    form = encode_form(('name="top"', b"2"), ('name="photo"; filename="é.png"', content))
    expected = send_request(url, "/predict?top=2&name=%C3%A9.png", content)
    assert expected[0] == 200
    assert send_request(url, "/predict", form, FORM_HEADERS) == expected


def test_form_with_several_files_gets_the_output_of_predict(small_run, url, photos):
    Path("broken.png").write_text("no image")
    paths = ["photos/red/0.png", "broken.png", "photos/blue/1.png"]
    form = encode_form(*((f'name="file"; filename="{path}"', Path(path).read_bytes()) for path in paths))
    expected = CliRunner().invoke(main, ["predict", str(small_run.folder), *paths, "--json"]).stdout
    assert send_request(url, "/predict", form, FORM_HEADERS) == (200, expected)


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        (encode_form((FILE_PART, b"image"))[:-12], 400, "truncated"),
        (b"no boundary", 400, "cannot be read"),
        (encode_form(('name="file"', b"photo.jpg")), 400, "file=@photo.jpg"),
        (encode_form((FILE_PART, b""), ('name="tops"', b"2")), 400, "The options are"),
        (encode_form((FILE_PART, b""), (FILE_PART, b""), ('name="name"', b"a")), 400, "one file, got 2"),
        (encode_form(*[(FILE_PART, b"")] * 101), 400, "Too many files"),
        (encode_form((FILE_PART, b"P5 9000 9000 255 ")), 413, "81,000,000 pixels"),
        (iter([encode_form(*[(FILE_PART, bytes(350_000))] * 3)]), 413, "limit of 1 MB"),
    ],
    ids=["truncated", "malformed", "no file", "field", "name", "file count", "pixels", "total size"],
)
def test_bad_form_is_rejected_with_the_cause(url, body, status, message):
    actual_status, text = send_request(url, "/predict", body, FORM_HEADERS)
    assert actual_status == status
    assert message in text


def test_large_form_is_not_spooled_to_disk(monkeypatch):
    monkeypatch.setattr("tempfile.SpooledTemporaryFile.rollover", lambda file: pytest.fail("wrote a temporary file"))
    content = bytes(range(256)) * 10_000
    upload = asyncio.run(parse_upload(Headers(FORM_HEADERS), encode_form((FILE_PART, content))))
    assert upload.files == [("a.png", content)]


@pytest.mark.parametrize(
    ("data", "labels"),
    [({"task": "regression"}, [str(n / 7) for n in range(60)]), ({"label_separator": ";"}, ["a", "b", "a;b"] * 20)],
    ids=["a number", "several labels"],
)
def test_other_tasks_are_served_suggested_and_compared(data, labels):
    images = np.random.default_rng(0).integers(0, 255, (70, 8, 8, 3), np.uint8)
    rows = [f"{index}.png,{label}" for index, label in enumerate(labels)]
    for index, image in enumerate(images):
        Image.fromarray(image).save(f"{index}.png")
    Path("labels.csv").write_text("\n".join(["path,label", *rows]))
    model = {"layers": [{"Conv2D": {"filters": 2, "kernel_size": 3}}]}
    recipe = {"data": data | {"table": "labels.csv", "image_size": 8}, "model": model, "training": {"epochs": 1}}
    run = kerasrecipes.run(recipe)
    with start_server(run, "127.0.0.1", 0, 1) as (url, _):
        response = json.loads(send_request(url, "/predict?name=65.png&heat_map", Path("65.png").read_bytes())[1])
        assert send_request(url, "/predict?top=2", b"")[1].startswith('{"error": "top ')
    assert response.pop("heat_map").startswith("data:image/jpeg")
    assert response == json.loads(CliRunner().invoke(main, ["predict", str(run.folder), "65.png", "--json"]).stdout)
    suggested_paths = {prediction.path for prediction in kerasrecipes.suggest(run, Path().glob("*.png"), 4)}
    assert len(suggested_paths) == 4 and suggested_paths < {f"{index}.png" for index in range(60, 70)}
    assert "it is level with copy" in repr(kerasrecipes.compare(run, shutil.copytree(run.folder, "copy")))


def encode_tiff(values, **tags):
    """`tags` overwrite the header's values."""
    tifffile.imwrite(file := io.BytesIO(), values, photometric="rgb", metadata=None)
    file.seek(0)
    with tifffile.TiffFile(file) as tiff:
        for name, value in tags.items():
            tiff.pages.first.tags[name].overwrite(value)
    return file.getvalue()


def test_damaged_tiff_fails_only_its_own_request(url):
    pixels = np.zeros((8, 8, 3), np.uint8)
    bodies = [encode_tiff(pixels, ImageLength=0), encode_tiff(pixels), encode_tiff(pixels)] * 6
    with ThreadPoolExecutor(len(bodies)) as pool:
        statuses = [status for status, _ in pool.map(lambda body: send_request(url, "/predict", body), bodies)]
    assert statuses == [400, 200, 200] * 6


@pytest.mark.parametrize(("dtype", "side"), [("float16", 9000), ("uint16", 6000), ("uint8", 20_000)])
def test_large_tiff_is_rejected_from_its_header(url, dtype, side):
    body = encode_tiff(np.zeros((8, 8, 3), dtype), ImageWidth=side, ImageLength=side, RowsPerStrip=side)
    assert send_request(url, "/predict", body)[0] == 413


def test_jpeg_of_a_64_megapixel_phone_is_accepted(url):
    Image.new("L", (9248, 6936), 90).save(file := io.BytesIO(), "JPEG")
    assert send_request(url, "/predict", file.getvalue())[0] == 200


@pytest.mark.parametrize("sent_bytes", [1, 999_999])
def test_stalled_uploads_do_not_block_other_clients(url, sent_bytes):
    with ExitStack() as stack:
        for _ in range(40):
            connection = stack.enter_context(closing(http.client.HTTPConnection(url.removeprefix("http://"))))
            connection.request("POST", "/predict", bytes(sent_bytes), {"Content-Length": "1000000"})
        assert send_request(url, "/predict", encode_png(Image.new("RGB", (8, 8))))[0] == 200


def test_full_upload_buffer_evicts_the_stalled_upload_and_recovers_its_capacity():
    buffer = UploadBuffer(max_upload_bytes=10, capacity_bytes=10)

    async def upload(byte_count, stall_seconds=0):
        async def generate_chunks():
            yield bytes(byte_count)
            await asyncio.sleep(stall_seconds)

        try:
            async with buffer.receive_body(generate_chunks(), partial(parse_upload, Headers())) as parsed:
                return len(parsed.files[0][1])
        except HTTPException as error:
            return error.status_code

    async def run_uploads():
        return [*await asyncio.gather(upload(8, stall_seconds=20), upload(5)), await upload(10)]

    assert asyncio.run(run_uploads()) == [503, 5, 10]


@pytest.mark.parametrize(("pixel_count", "expected_concurrency"), [(60_000_000, 1), (1_000_000, 3)])
def test_decode_limiter_serializes_only_large_images(pixel_count, expected_concurrency):
    limiter, steps = DecodeLimiter(), []

    async def decode():
        async with limiter.reserve_memory(ImageHeader(pixel_count, 3, is_deep=False, is_jpeg=False)):
            steps.append(1)
            await asyncio.sleep(0)
            steps.append(-1)

    async def run_decodes():
        await asyncio.gather(decode(), decode(), decode())

    asyncio.run(run_decodes())
    assert np.cumsum(steps).max() == expected_concurrency


@pytest.mark.parametrize(
    ("headers", "expected_status"),
    [
        ({"Origin": "https://elsewhere.invalid"}, 403),
        ({"Origin": "http://127.0.0.1:1", "Sec-Fetch-Site": "same-site"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "https://proxy.invalid.elsewhere.invalid"}, 403),
        ({"Origin": "https://proxy.invalid:8443"}, 200),
        ({"Origin": "http://localhost:9000", "Host": "localhost:9000"}, 200),
        ({"Origin": "https://tunnel.invalid", "Sec-Fetch-Site": "same-origin"}, 200),
    ],
)
def test_post_is_accepted_only_from_the_own_or_an_allowed_origin(url, headers, expected_status):
    assert send_request(url, "/predict", encode_png(Image.new("RGB", (8, 8))), headers)[0] == expected_status


def test_a_port_in_use_is_named(small_run, url):
    with pytest.raises(kerasrecipes.InputError, match="Choose another --port"):
        kerasrecipes.serve(small_run, port=int(url.rpartition(":")[2]))


@pytest.mark.skipif(sys.platform == "win32", reason="it sends a POSIX signal")
def test_command_listens_on_loopback_and_stops_on_sigterm(small_run):
    command = [sys.executable, "-m", "kerasrecipes", "serve", small_run.folder, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = server.stderr.readline().split()[-1]
            assert url.startswith("http://127.0.0.1:") and json.loads(send_request(url, "/health")[1])["status"] == "ok"
        finally:
            server.send_signal(signal.SIGTERM)
        assert server.wait(30) == 130


def test_on_a_phone_the_page_shows_classes_heat_maps_unknown_and_errors_as_text(small_run):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    photos = small_run.folder.parent / "photos"
    run = kerasrecipes.run(small_run.folder / "recipe.yaml", {"decision.unknown": 0.3})
    photo = (photos / XSS_PAYLOAD / "0.png").read_bytes()
    files = {
        XSS_PAYLOAD + "_" * 80: photo,
        "odd.png": encode_png(Image.fromarray(np.eye(8, dtype=np.uint8) * 255)),
        "a.png": b"?",
    }
    known, outlier, _ = run.predict(files.values())
    assert known.label and outlier.unknown
    with start_server(run, "127.0.0.1", 0, 1) as (url, _), sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        page, requested_urls, errors = browser.new_page(viewport={"width": 375, "height": 700}), [], []
        page.on("request", lambda request: requested_urls.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(url)
        page.set_input_files(
            "input", [{"name": name, "mimeType": "image/png", "buffer": files[name]} for name in files]
        )
        page.wait_for_selector("article:nth-child(3)")
        page.wait_for_selector("[aria-busy]", state="detached", strict=False)
        assert page.locator("h2").all_inner_texts() == [known.label, "unknown", "No answer"]
        first, _, last = page.locator("article").all_inner_texts()
        assert (
            first.count(XSS_PAYLOAD) >= 2 and f"{known.confidence:.1%} confidence" in first and "a.png is not a" in last
        )
        widths = "Promise.all([...document.images].map(image => image.decode().then(() => image.naturalWidth)))"
        assert page.evaluate(widths) == [40, 448, 8, 448]
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
        assert not errors and all(requested_url.startswith((url, "data:", "blob:")) for requested_url in requested_urls)
        page.screenshot(path="page.png", full_page=True)
        browser.close()


@contextmanager
def open_page(url):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    with sync_playwright() as playwright, closing(playwright.chromium.launch(executable_path=chromium)) as browser:
        page = browser.new_page(locale="en-US")
        page.goto(url)
        yield page


def drop_paths(page, *paths):
    session = page.context.new_cdp_session(page)
    data = {"items": [], "files": [str(path) for path in paths], "dragOperationsMask": 1}
    for event_type in ("dragEnter", "dragOver", "drop"):
        session.send("Input.dispatchDragEvent", {"type": event_type, "x": 400, "y": 130, "data": data})


@pytest.mark.slow
def test_page_classifies_a_dropped_directory_and_shows_the_threshold(small_run, tmp_path, write_photos):
    run = kerasrecipes.run(small_run.folder / "recipe.yaml", {"decision": {"positive": "red", "recall": 0.9}})
    directory = write_photos(tmp_path / "dropped", ("red", "blue"), count=1)
    (directory / ".DS_Store").write_bytes(b"?")
    (tmp_path / "empty").mkdir()
    expected_labels = [prediction.label for prediction in run.predict(directory)]
    with start_server(run, "127.0.0.1", 0, 1) as (url, _), open_page(url) as page:
        drop_paths(page, directory)
        expect(page.locator("h2")).to_have_text(expected_labels, timeout=60_000)
        expect(page.locator(".name")).to_have_text(["dropped/blue/0.png", "dropped/red/0.png"])
        expect(page.locator(".detail").first).to_contain_text(f"its threshold of {100 * run.task.threshold:.3g}")
        drop_paths(page, tmp_path / "empty")
        expect(page.locator(".error .detail")).to_have_text("This directory has no files.")
        page.screenshot(path="page.png", full_page=True)


@pytest.mark.slow
def test_page_shows_every_digit_of_a_value_and_explains_a_network_error(url, photos):
    cases = [
        ({"value": 1234567.5, "low": 1234560.2500001, "high": 1234574.75}, "1,234,567.5", "1,234,560.3 to 1,234,574.8"),
        ({"value": 1.2345678e-7, "low": None, "high": None}, "0.00000012345678", ""),
    ]
    with open_page(url) as page:
        for response, expected_value, expected_interval in cases:
            page.route("**/predict?*", lambda route, _, response=response: route.fulfill(json=response))
            page.set_input_files("input", photos / "red" / "0.png")
            expect(page.locator("h2").first).to_have_text(expected_value)
            expect(page.locator(".detail").first).to_contain_text(expected_interval)
        page.route("**/predict?*", lambda route: route.abort())
        page.set_input_files("input", photos / "red" / "0.png")
        expect(page.locator(".error .detail")).to_contain_text("The server did not respond")
