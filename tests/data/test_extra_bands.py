import io

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageDraw, ImageFilter

import kerasrecipes
from kerasrecipes.data.dataset import Example
from kerasrecipes.data.extra_bands import ExtraBand, classify_extra_band
from kerasrecipes.data.loader import open_dataset
from kerasrecipes.data.pixel_loader import get_image_format, load_pixels
from kerasrecipes.errors import InputError
from kerasrecipes.images.decoder import decode_frame
from kerasrecipes.storage.record import ImageFormat

SIDE = 64
RADII = np.hypot(*np.ogrid[-32:32, -32:32])


def make_photo(seed=0):
    coarse = np.random.default_rng(seed).integers(0, 256, (6, 6, 3), dtype=np.uint8)
    return np.asarray(Image.fromarray(coarse).resize((SIDE, SIDE), Image.Resampling.BICUBIC))


def make_band(mean, deviation=3):
    return np.random.default_rng(mean).normal(mean, deviation, (SIDE, SIDE)).clip(0, 255).astype(np.uint8)


def make_strokes():
    canvas = Image.new("L", (4 * SIDE, 4 * SIDE))
    ImageDraw.Draw(canvas).line([(20, 30), (230, 90), (40, 200), (220, 240)], fill=255, width=7)
    return np.asarray(canvas.resize((SIDE, SIDE), Image.Resampling.LANCZOS))


def make_disc(blur_radius):
    disc = Image.fromarray((RADII < 16).astype(np.uint8) * 255)
    return np.asarray(disc.filter(ImageFilter.GaussianBlur(blur_radius)))


def encode_with_pillow(bands, file_format="PNG", **options):
    Image.fromarray(np.dstack(bands)).save(buffer := io.BytesIO(), file_format, **options)
    return buffer.getvalue()


def encode_tiff(bands, extrasamples, photometric="rgb", planarconfig="contig", **options):
    values = np.moveaxis(np.dstack(bands), 2, 0) if planarconfig == "separate" else np.dstack(bands)
    options |= {"photometric": photometric, "extrasamples": extrasamples, "planarconfig": planarconfig}
    tifffile.imwrite(buffer := io.BytesIO(), values, **options)
    return buffer.getvalue()


def convert_to_uint16(values):
    return values.astype(np.uint16) * 16


ENCODERS = {
    "png": lambda rgb, band: encode_with_pillow([rgb, band]),
    "webp": lambda rgb, band: encode_with_pillow([rgb, band], "WEBP", lossless=True),
    "16-bit png": lambda rgb, band: cv2.imencode(".png", convert_to_uint16(np.dstack([rgb[..., ::-1], band])))[
        1
    ].tobytes(),
    "alpha tiff": lambda rgb, band: encode_tiff([rgb, band], ["unassalpha"]),
    "premultiplied tiff": lambda rgb, band: encode_tiff([rgb, band], ["assocalpha"]),
    "compressed premultiplied tiff": lambda rgb, band: encode_tiff([rgb, band], ["assocalpha"], compression="zlib"),
    "unspecified tiff": lambda rgb, band: encode_tiff([rgb, band], ["unspecified"]),
    "planar tiff": lambda rgb, band: encode_tiff(
        [convert_to_uint16(rgb), convert_to_uint16(band)], ["unspecified"], "rgb", "separate"
    ),
    "five bands": lambda rgb, band: encode_tiff(
        [convert_to_uint16(rgb), convert_to_uint16(band), convert_to_uint16(band)], ["unspecified"] * 2
    ),
    "four untyped bands": lambda rgb, band: encode_tiff(
        [convert_to_uint16(rgb), convert_to_uint16(band)], ["unspecified"] * 3, "minisblack"
    ),
    "float tiff": lambda rgb, band: encode_tiff(
        [convert_to_uint16(rgb).astype("f4"), band.astype("f4")], ["unassalpha"]
    ),
    "grey png": lambda rgb, band: encode_with_pillow([rgb[..., 0], band]),
    "grey tiff": lambda rgb, band: encode_tiff(
        [convert_to_uint16(rgb[..., 0]), convert_to_uint16(band)], ["unspecified"], "minisblack"
    ),
}


def classify_content(content):
    return classify_extra_band(content, decode_frame(content))


def write_images(directory, encode, count=4):
    for index in range(2 * count):
        (directory / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        (directory / "ab"[index % 2] / f"{index}.png").write_bytes(encode(index))
    return directory


@pytest.mark.parametrize("kind", ENCODERS)
def test_data_band_raises_an_error_that_names_the_key(kind, tmp_path, open_data):
    write_images(tmp_path, lambda index: ENCODERS[kind](make_photo(index), make_band((15, 170)[index % 2])))
    with pytest.raises(InputError, match=r"8 of 8 images.*data\.extra_bands=ignore"):
        open_data(folder=tmp_path)


@pytest.mark.parametrize("kind", ENCODERS)
def test_ignoring_extra_bands_gives_the_stored_colours(kind):
    example = Example("", "", "test", "", lambda: ENCODERS[kind](make_photo(), make_band(170)))
    format = ImageFormat(image_size=(SIDE, SIDE), resize="stretch", pixel_range=(0, 4080), extra_bands="ignore")
    expected = make_photo()[..., :1] if "grey" in kind else make_photo()
    assert (load_pixels([example], format)[0] == expected).all()


@pytest.mark.parametrize(
    "band",
    [
        make_photo(1)[..., 0],
        make_band(235, 20),
        np.where(RADII < 24, make_band(120, 30), 0).astype(np.uint8),
        (make_photo(1)[..., 0].clip(150) - 150),
    ],
    ids=["full range", "saturated", "no-data border", "sparse fluorescence"],
)
def test_sensor_bands_are_classified_as_data(band):
    assert classify_content(encode_with_pillow([make_photo(), band])) == ExtraBand.DATA_IN_ALPHA


@pytest.mark.parametrize(
    ("colours", "alpha"),
    [
        (make_photo(), make_disc(0)),
        (make_photo(), make_disc(3)),
        (make_photo(), make_disc(0) // 255),
        (make_photo(), make_strokes()),
        (make_photo(), np.tile(np.linspace(0, 255, SIDE).astype(np.uint8), (SIDE, 1))),
        (make_photo(), (255 - 5 * RADII).astype(np.uint8)),
        (make_photo(), np.full((SIDE, SIDE), 200, np.uint8)),
        (np.zeros((SIDE, SIDE, 3), np.uint8), make_photo()[..., 0]),
    ],
    ids=["cut-out", "feathered", "mask of 0 and 1", "strokes", "fade", "vignette", "uniform", "smoke"],
)
def test_real_transparency_is_classified_as_transparency(colours, alpha):
    assert classify_content(encode_with_pillow([colours, alpha])) == ExtraBand.TRANSPARENCY


def test_cut_outs_need_no_key_and_get_no_note(tmp_path, open_data):
    write_images(tmp_path, lambda index: encode_with_pillow([make_photo(index), make_disc(1)]))
    assert "band" not in " ".join(open_data(folder=tmp_path).notes)


def test_single_image_with_a_data_band_is_named_in_a_note(photos, open_data):
    (photos / "red" / "glass.png").write_bytes(encode_with_pillow([make_photo(), make_band(170)]))
    assert any("glass.png" in note and "data.extra_bands" in note for note in open_data(folder=photos).notes)


def test_alpha_setting_composites_the_band_on_white(tmp_path, scratch):
    write_images(tmp_path / "tiles", lambda index: encode_with_pillow([make_photo(index), make_band(170)]))
    recipe = kerasrecipes.load_recipe(
        scratch, {"data.folder": tmp_path / "tiles", "data.image_size": SIDE, "data.extra_bands": "alpha"}
    )
    dataset = open_dataset(recipe)
    example = next(example for example in dataset.examples if example.path.endswith("0.png"))
    opacity = make_band(170)[..., None] / 255
    expected = make_photo() * opacity + 255 * (1 - opacity)
    assert abs(load_pixels([example], get_image_format(recipe, dataset))[0] - expected).max() <= 1


def test_key_without_extra_bands_is_an_error(photos, open_data):
    with pytest.raises(InputError, match="extra_bands: has no effect"):
        open_data(folder=photos, extra_bands="ignore")


@pytest.mark.slow
def test_run_stores_the_setting_for_prediction_and_continuation(tmp_path, scratch):
    directory = write_images(tmp_path / "tiles", lambda index: ENCODERS["png"](make_photo(index), make_band(99)), 6)
    overrides = {"data.folder": directory, "data.extra_bands": "ignore", "training.epochs": 1}
    run = kerasrecipes.load(kerasrecipes.run(scratch, overrides, out=tmp_path / "run").folder)
    from_file, from_rgb = run.predict([directory / "a" / "0.png", make_photo(0)])
    assert from_file.probabilities == from_rgb.probabilities
    continued = kerasrecipes.load_recipe({"data": {"folder": directory}, "model": {"weights": run.folder}})
    assert get_image_format(continued, open_dataset(continued)).extra_bands == "ignore"
