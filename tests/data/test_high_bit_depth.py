import io
import itertools
import json

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageDraw

import kerasrecipes
from kerasrecipes.data.dataset import Example
from kerasrecipes.data.loader import open_dataset
from kerasrecipes.data.pixel_loader import load_pixels
from kerasrecipes.errors import InputError
from kerasrecipes.images import decoder
from kerasrecipes.images.high_bit_depth import HighBitDepthImage, compute_shared_range, round_pixel_range
from kerasrecipes.storage.record import ImageFormat


def create_photo(index=0):
    coarse = np.random.default_rng(index).integers(0, 256, (6, 8, 3), dtype=np.uint8)
    return np.asarray(Image.fromarray(coarse).resize((64, 48), Image.Resampling.BICUBIC))


def load_content(content, size=(48, 64), **format):
    decoder.check_image(content)
    example = Example("", "", "test", "", lambda: content)
    return load_pixels([example], ImageFormat(image_size=size, resize="stretch", **format))[0].astype(int)


def write_images(directory, create_pixels, count=6, suffix="png"):
    for class_index, name in enumerate("ab"):
        (directory / name).mkdir(parents=True)
        for index in range(count):
            Image.fromarray(create_pixels(class_index, class_index * count + index)).save(
                directory / name / f"{index}.{suffix}"
            )
    return directory


def encode_tiff(values, **options):
    tifffile.imwrite(buffer := io.BytesIO(), values, **options)
    return buffer.getvalue()


def encode_with_opencv(suffix, values):
    return cv2.imencode(suffix, values[..., ::-1])[1].tobytes()


DEEP = create_photo().astype(np.uint16) * 16
DEEP_FILES = {
    "png": lambda: encode_with_opencv(".png", DEEP),
    "ppm": lambda: encode_with_opencv(".ppm", DEEP),
    "lzw": lambda: encode_with_opencv(".tif", DEEP),
    "float by OpenCV": lambda: encode_with_opencv(".tif", DEEP.astype(np.float32)),
    "double": lambda: encode_tiff(DEEP.astype(np.float64), photometric="rgb", compression="zlib"),
    "planar": lambda: encode_tiff(np.moveaxis(DEEP, 2, 0), photometric="rgb", planarconfig="separate"),
    "bands": lambda: encode_tiff(DEEP.astype(np.int16), photometric="minisblack", planarconfig="contig"),
    "alpha": lambda: encode_tiff(np.dstack([DEEP, np.full((48, 64), 65535, np.uint16)]), photometric="rgb"),
    "rotated": lambda: encode_tiff(np.rot90(DEEP), photometric="rgb", extratags=[(274, "H", 1, 6)]),
}


@pytest.mark.parametrize("kind", DEEP_FILES)
@pytest.mark.parametrize("pixel_range", [None, (0, 4095)])
def test_deep_colour_loads_as_the_same_photo_in_8_bits(kind, pixel_range):
    assert abs(load_content(DEEP_FILES[kind](), pixel_range=pixel_range) - create_photo()).max() <= 1


def test_unreadable_tiff_error_gives_the_reason():
    with pytest.raises(decoder.UnreadableError, match="13 bands"):
        load_content(encode_tiff(np.zeros((8, 8, 13), np.uint16), photometric="minisblack", planarconfig="contig"))
    content = DEEP_FILES["double"]()
    for length in (6, 40, 300, len(content) - 100):
        with pytest.raises(decoder.UnreadableError):
            load_content(content[:length])


@pytest.mark.parametrize(
    ("region", "outlier"),
    [(np.s_[::9, ::7], 60000), (np.s_[:, 5], 0), (np.s_[4:9, 4:9], 45000), (np.s_[:, :20], 0), (np.s_[:9], np.nan)],
)
def test_outliers_do_not_widen_a_narrow_range(region, outlier):
    values = create_photo()[..., 0] + np.float32(30000)
    values[region] = outlier
    low, high = HighBitDepthImage(values).compute_extent()
    assert 30000 <= low < 30050
    assert 30200 < high <= 30255


def test_small_bright_spot_is_not_an_outlier():
    rows, columns = np.ogrid[-64:64, -64:64]
    values = np.random.default_rng(0).normal(100, 5, (128, 128)) + 3000 * np.exp(-(rows**2 + columns**2) / 18)
    assert HighBitDepthImage(values).compute_extent()[1] > 2500


def test_shared_range_ignores_an_outlier_image_but_not_a_small_class():
    extents = np.array([[5, 900]] * 20 + [[0, 60000]])
    assert compute_shared_range([extents]) == (0, 1023)
    assert compute_shared_range([extents, np.array([[0, 3600]] * 3)]) == (0, 4095)
    assert round_pixel_range(30010, 30400) == round_pixel_range(30005, 30420) == (29952, 30464)


def test_pixel_range_is_shared_by_training_prediction_and_continuation(tmp_path, scratch):
    directory = write_images(
        tmp_path / "deep",
        lambda class_index, index: create_photo(index)[..., 0].astype(np.uint16) * (3, 14)[class_index],
    )
    run = kerasrecipes.run(scratch, {"data.folder": directory, "training.epochs": 1}, out=tmp_path / "run")
    assert json.loads((run.folder / "result.json").read_text())["model"]["pixel_range"] == [0, 4095]
    dark = np.asarray(Image.open(directory / "a" / "0.png"))
    (as_file,), (as_array,) = (
        run.predict(directory / "a" / "0.png"),
        run.predict(np.rint(dark / 4095 * 255).astype("u1")),
    )
    assert as_file.probabilities == pytest.approx(as_array.probabilities, abs=1e-5)
    dim = write_images(tmp_path / "dim", lambda _, index: create_photo(50 + index)[..., 0].astype(np.uint16) * 2)
    continued = kerasrecipes.load_recipe({"data": {"folder": dim}, "model": {"weights": run.folder}})
    assert open_dataset(continued).pixel_range == (0, 4095)


def test_a_pixel_range_needs_deep_images_and_black_below_white(photos, open_data):
    with pytest.raises(InputError, match="pixel_range: has no effect: no image has more than 8 bits"):
        open_data(folder=photos, pixel_range=[0, 100])
    with pytest.raises(InputError, match="black below white"):
        open_data(folder=photos, pixel_range=[5, 5])


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize("colours", [["white"], ["black"], ["#f4f4f4"], ["white", "black"], ["red", "white"]])
def test_every_colour_is_visible_on_transparency(colours, mode):
    drawing = Image.new("RGBA", (64, 48))
    for index, colour in enumerate(colours):
        ImageDraw.Draw(drawing).rectangle((10 + 25 * index, 10, 25 + 25 * index, 30), fill=colour)
    drawing.convert(mode).save(buffer := io.BytesIO(), "PNG")
    pixels = load_content(buffer.getvalue())
    assert all(abs(pixels[20, 15 + 25 * index] - pixels[0, 0]).max() > 50 for index in range(len(colours)))


def test_a_cut_out_photo_stays_on_white():
    alpha = np.pad(np.full((28, 44), 255, np.uint8), 10)
    Image.fromarray(np.dstack([create_photo(), alpha])).save(buffer := io.BytesIO(), "PNG")
    assert (load_content(buffer.getvalue()) == np.where(alpha[..., None], create_photo(), 255)).all()


def test_default_resize_keeps_the_edge_and_cropping_it_is_an_error(tmp_path, open_data):
    directory = write_images(tmp_path, lambda _, index: np.pad(create_photo(index), [(0, 0), (0, 300), (0, 0)]))
    assert not open_data(folder=directory).notes
    with pytest.raises(InputError, match=r"data\.resize: .* blank\. Cropping cuts away"):
        open_data(folder=directory, resize="crop")


def test_a_scale_that_blanks_images_is_an_error(tmp_path, open_data):
    directory = write_images(tmp_path, lambda _, index: create_photo(index)[..., 0] + np.uint16(30000))
    assert np.ptp(open_data(folder=directory).pixel_range) <= 512
    with pytest.raises(InputError, match=r"pixel_range: .* blank.* run from 30\d+ to 30\d+, while 0 becomes black"):
        open_data(folder=directory, pixel_range=[0, 4095])


def test_one_class_may_be_blank_but_not_two(tmp_path, open_data):
    def create_blank(_, index):
        return np.full((20, 20 + index), 255, np.uint8)

    directory = write_images(
        tmp_path / "one",
        lambda class_index, index: create_photo(index) if class_index else create_blank(class_index, index),
    )
    assert "Some images reach the model blank" in open_data(folder=directory).notes[-1]
    with pytest.raises(InputError, match=r'"a" and "b" reach the model blank.*\(255, 255, 255\)'):
        open_data(folder=write_images(tmp_path / "two", create_blank))


@pytest.mark.parametrize("tag", ["ImageLength", "ImageWidth"])
def test_tiff_with_a_zero_dimension_is_skipped_by_name(tag, photos, open_data):
    path = photos / "red" / "zero.tif"
    tifffile.imwrite(path, create_photo(), metadata=None)
    with tifffile.TiffFile(path, mode="r+") as file:
        file.pages.first.tags[tag].overwrite(0)
    assert [skipped.path for skipped in open_data(folder=photos).skipped] == [str(path)]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
def test_tiff_with_any_corrupt_tag_is_either_rejected_or_loaded(dtype):
    content = encode_tiff(create_photo()[:8, :8].astype(dtype), photometric="rgb", metadata=None)
    with tifffile.TiffFile(io.BytesIO(content)) as file:
        offsets = [tag.offset + field for tag in file.pages.first.tags for field in (2, 4, 8)]  # type, count, value
    outcomes = set()
    for offset, value in itertools.product(offsets, (0, 2, 5)):
        corrupt = content[:offset] + bytes([value]) + content[offset + 1 :]
        try:
            decoder.check_image(corrupt)
        except decoder.UnreadableError:
            outcomes.add("rejected")
        else:
            outcomes.add(load_content(corrupt).shape)
    assert outcomes == {"rejected", (48, 64, 3)}
