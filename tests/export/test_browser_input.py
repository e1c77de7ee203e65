"""The JavaScript in docs/export.md, run in Chromium, gives the pixels that a run's own loader gives."""

import base64
import io
import re
import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms
from playwright.sync_api import sync_playwright

from kerasrecipes.data.dataset import Example
from kerasrecipes.data.pixel_loader import DRAFT_MARGIN, load_pixels
from kerasrecipes.storage.record import ImageFormat

pytestmark = pytest.mark.slow

EXPORT_PAGE = Path(__file__).parents[2] / "docs/export.md"
PREPARE_CALL = (
    "async ([text, sidecar]) => (await preparePhoto(new Blob([Uint8Array.fromBase64(text)]), sidecar)).join()"
)
FORMATS = [
    ImageFormat(image_size=(24, 24), resize="stretch"),
    ImageFormat(image_size=(17, 24), resize="crop"),
    ImageFormat(image_size=(24, 19), resize="pad"),
    ImageFormat(image_size=(23, 24), resize="pad", decoder=1),
    ImageFormat(image_size=(24, 17), resize="crop", decoder=1),
]


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    (script,) = re.findall(r"^```js\n(.*?)^```", EXPORT_PAGE.read_text(), re.MULTILINE | re.DOTALL)
    path = tmp_path_factory.mktemp("browser") / "page.html"  # unlike about:blank, a file is a secure context
    path.write_text(f"<script>{script}</script>")
    with sync_playwright() as playwright, closing(playwright.chromium.launch(executable_path=chromium)) as browser:
        page = browser.new_page()
        page.goto(path.as_uri())
        yield page


def encode_photo(size, file_format="JPEG", mode="RGB", orientation=1, **options):
    random = np.random.default_rng(size)
    blocks = Image.fromarray(random.integers(0, 256, (9, 13, 4), np.uint8)).resize(size, Image.NEAREST)
    pixels = np.clip(np.asarray(blocks) + random.normal(0, 20, (*size[::-1], 4)), 0, 255).astype(np.uint8)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(pixels).convert(mode).save(file := io.BytesIO(), file_format, exif=exif, **options)
    return file.getvalue()


def create_profile_with_swapped_primaries():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return profile.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")


def compute_differences(page, content, image_format):
    sidecar = image_format.model_dump(mode="json") | {"jpeg_draft_side": DRAFT_MARGIN * max(image_format.image_size)}
    actual = page.evaluate(PREPARE_CALL, [base64.b64encode(content).decode(), sidecar])
    expected = load_pixels([Example("photo", "", "test", "", lambda: content)], image_format)
    return np.abs(np.array(actual.split(","), float) - expected.ravel())


PHOTOS = {
    "upscaled": {"size": (13, 9)},
    "full scale": {"size": (91, 70)},
    "half scale": {"size": (131, 101)},
    "quarter scale, progressive": {"size": (200, 333), "progressive": True, "subsampling": 0},
    "eighth scale": {"size": (640, 480)},
    "grey": {"size": (131, 101), "mode": "L"},
    "JPEG with a profile": {"size": (131, 101), "icc_profile": create_profile_with_swapped_primaries()},
    "PNG with a profile": {
        "size": (77, 120),
        "file_format": "PNG",
        "icc_profile": create_profile_with_swapped_primaries(),
    },
    "rotated PNG": {"size": (150, 120), "file_format": "PNG", "orientation": 6},
    "WebP": {"size": (150, 120), "file_format": "WEBP"},
    **{f"orientation {value}": {"size": (213, 197), "orientation": value} for value in range(2, 9)},
}


@pytest.mark.parametrize("name", PHOTOS)
def test_pixels_are_identical(page, name):
    content = encode_photo(**PHOTOS[name])
    assert [compute_differences(page, content, image_format).max() for image_format in FORMATS] == [0] * len(FORMATS)


def test_transparent_photo_is_composited_on_white(page):
    assert compute_differences(page, encode_photo((90, 70), "PNG", "RGBA"), FORMATS[0]).max() <= 1


def test_block_averages_approximate_a_missing_image_decoder(page):
    page.evaluate("delete globalThis.ImageDecoder")
    differences = compute_differences(page, encode_photo((645, 483), orientation=6), FORMATS[0])
    page.reload()
    assert 0 < differences.mean() < 1
