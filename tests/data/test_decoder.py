import io
import struct
import subprocess
import sys
import warnings
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from kerasrecipes.data.dataset import Example
from kerasrecipes.data.file_scanner import find_images
from kerasrecipes.data.pixel_loader import load_pixels
from kerasrecipes.errors import InputError
from kerasrecipes.images import decoder
from kerasrecipes.storage.record import ImageFormat

NOISE = np.random.default_rng(0).integers(0, 256, (48, 64, 3), dtype=np.uint8)
SMOOTH = np.asarray(Image.fromarray(NOISE[:3, :4]).resize((64, 48), Image.Resampling.BICUBIC))


def encode_image(pixels, file_format="PNG", **options):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, file_format, **options)
    return buffer.getvalue()


def load_content(content, size=(48, 64), resize="stretch", **format):
    return load_pixels(
        [Example("photo.jpg", "", "test", "", lambda: content)], ImageFormat(image_size=size, resize=resize, **format)
    )[0].astype(int)


def test_crop_pad_and_stretch():
    assert (load_content(encode_image(NOISE), (48, 48), "crop") == NOISE[:, 8:56]).all()
    assert (load_content(encode_image(NOISE), (64, 64), "pad") == np.pad(NOISE, [(8, 8), (0, 0), (0, 0)])).all()
    assert (
        load_content(encode_image(NOISE), (20, 30)) == Image.fromarray(NOISE).resize((30, 20), Image.Resampling.BICUBIC)
    ).all()


@given(st.tuples(st.integers(4, 90), st.integers(4, 90)))
def test_pad_and_crop_match_pillow(size):
    for resize, pillow_function in [("pad", ImageOps.pad), ("crop", ImageOps.fit)]:
        assert (
            load_content(encode_image(NOISE), size, resize) == pillow_function(Image.fromarray(NOISE), size[::-1])
        ).all()


def test_decoder_1_keeps_its_padding():
    assert (
        load_content(encode_image(NOISE), (51, 64), "pad", decoder=1) == np.pad(NOISE, [(1, 2), (0, 0), (0, 0)])
    ).all()


def test_import_preserves_the_pixel_limit_and_warning_filters():
    code = """if True:
        import warnings, numpy, PIL.Image
        before = PIL.Image.MAX_IMAGE_PIXELS, list(warnings.filters)
        import kerasrecipes.images.decoder
        assert before == (PIL.Image.MAX_IMAGE_PIXELS, warnings.filters)"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("limit", [10, 2000])
def test_threads_decode_under_a_strict_pixel_limit_and_restore_it(limit, monkeypatch):
    contents = [encode_image(SMOOTH, file_format) for file_format in ("JPEG", "PNG", "TIFF", "WEBP", "GIF", "BMP")]
    contents.append(encode_image(SMOOTH, "JPEG", exif=b"Exif\0\0II*\0\x08\0\0\0\x05\0cut short"))
    examples = [Example("", "", "test", "", lambda content=content: content) for content in contents * 10]
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", limit)
    filters = list(warnings.filters)
    pixels = load_pixels(examples, ImageFormat(image_size=(100, 100), resize="stretch"))
    assert abs(pixels.mean(axis=(1, 2, 3)) - SMOOTH.mean()).max() < 3
    assert (limit, filters) == (Image.MAX_IMAGE_PIXELS, warnings.filters)


def test_a_batch_keeps_its_order_across_threads():
    shades = [encode_image(np.full((120, 120), shade, np.uint8)) for shade in range(40)]
    examples = [Example("", "", "test", "", lambda content=content: content) for content in shades]
    assert load_pixels(examples, ImageFormat(image_size=(100, 100), resize="crop")).mean(
        axis=(1, 2, 3)
    ).tolist() == list(range(40))


@pytest.mark.parametrize("pixels", [NOISE, NOISE[..., 0]])
def test_fast_path_for_small_pngs_is_exact(pixels):
    assert (decoder.decode_plain_png(encode_image(pixels), 10_000) == np.atleast_3d(pixels)).all()


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_exif_orientation_is_applied_once(file_format):
    exif = Image.Exif()
    exif[0x0112] = 6  # the image is stored rotated counterclockwise
    assert abs(load_content(encode_image(np.rot90(SMOOTH), file_format, exif=exif)) - SMOOTH).mean() < 5


def test_decoder_1_composites_all_transparency_on_white():
    assert (load_content(encode_image(np.dstack([NOISE, np.zeros((48, 64), np.uint8)])), decoder=1) == 255).all()
    assert (load_content(encode_image(np.full((48, 64), 7, np.uint8), transparency=7), decoder=1) == 255).all()


@pytest.mark.parametrize(("white", "dtype"), [(65535, np.uint16), (4095, np.uint16), (1, np.float32)])
def test_deep_grey_is_scaled_not_clipped(white, dtype):
    deep = (NOISE[..., 0] / 255 * white).astype(dtype)
    assert abs(load_content(encode_image(deep, "TIFF")) - NOISE[..., :1]).max() <= 1


def test_a_large_jpeg_is_decoded_small_without_aliasing():
    rings = (127 + 120 * np.cos(np.add.outer(np.arange(1200) ** 2, np.arange(1600) ** 2) / 2000)).astype(np.uint8)
    content = encode_image(rings, "JPEG", quality=95)
    assert decoder.decode_image(content, min_side=200).size == (400, 300)
    full = np.asarray(Image.open(io.BytesIO(content)).resize((100, 75), Image.Resampling.BICUBIC))
    assert abs(load_content(content, (75, 100))[..., 0] - full).mean() < 1.5


@pytest.mark.parametrize("side", [16_000, 100_000])
def test_too_many_pixels_are_rejected_from_the_header(side):
    content = bytearray(encode_image(NOISE))
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    with pytest.raises(InputError, match=r"photo\.jpg has .*the limit of 250,000,000"):
        load_content(bytes(content))


def test_postscript_is_not_opened():
    with pytest.raises(InputError, match=r"photo\.jpg is not a JPEG"):
        load_content(encode_image(NOISE, "EPS"))


@pytest.mark.parametrize("options", [{}, {"progressive": True}])
def test_check_image_rejects_corrupt_jpegs_and_accepts_intact_ones(options):
    intact = encode_image(NOISE, "JPEG", **options)
    decoder.check_image(intact + b"a motion photo's video")
    tables = intact.index(b"\xff\xc4") + 5
    for corrupt in [intact[:-500], intact[:-500] + bytes(500), intact[:tables] + b"\xfe" * 16 + intact[tables + 16 :]]:
        with pytest.raises(decoder.UnreadableError, match="is damaged"):
            decoder.check_image(corrupt)


def test_heic_requires_pillow_heif(tmp_path, monkeypatch):
    pillow_heif = pytest.importorskip("pillow_heif")
    pillow_heif.from_pillow(Image.fromarray(SMOOTH)).save(tmp_path / "phone.HEIC", quality=90)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "pillow_heif", None)
        decoder._register_heic_formats.cache_clear()
        with pytest.raises(InputError, match=r"phone\.HEIC .*pip install pillow-heif"):
            find_images([tmp_path])
    (example,), _ = find_images([tmp_path])
    assert abs(load_content(example.read()) - SMOOTH).mean() < 5


@pytest.fixture
def awkward_images(shared):
    directory = shared / "data" / "awkward"
    examples, skipped = find_images([directory])
    assert (len(examples), skipped) == (37, [])
    pixels = load_pixels(examples, ImageFormat(image_size=(32, 32), resize="stretch")).astype(int)
    return {example.path.rpartition("/")[2]: image for example, image in zip(examples, pixels, strict=True)}


def test_unusual_formats_decode_to_the_reference_pixels(awkward_images):
    equal_pairs = [(f"Portrait_{index}.jpg", "Portrait_1.jpg") for index in range(2, 9)]
    equal_pairs += [(f"hopper.{suffix}", "hopper.png") for suffix in ("avif", "bmp", "gif", "jpg", "tif", "webp")]
    equal_pairs += [("basi2c08.png", "basn2c08.png")]
    for name, reference in equal_pairs:
        assert abs(awkward_images[name] - awkward_images[reference]).mean() < 4, name
    assert len(np.unique(awkward_images["basn0g16.png"])) > 100
    assert 50 < awkward_images["16bit.cropped.tif"].mean() < 200
    assert np.ptp(awkward_images["16bit.cropped.tif"]) > 30
    for name in ("pil_sample_cmyk.jpg", "tiff_strip_cmyk_jpeg.tif"):
        assert awkward_images[name][-1, -1].max() < 30, "the background is black"
    assert (awkward_images["s01n3p01.png"] == (0, 0, 255)).all()
