import shutil
import socket
import subprocess
import sys

import numpy as np
import pytest
import tensorflow_datasets as tfds

from kerasrecipes.data.pixel_loader import load_pixels
from kerasrecipes.errors import InputError
from kerasrecipes.storage.record import ImageFormat

IMAGES = np.random.default_rng(0).integers(0, 256, (30, 8, 8, 3), dtype=np.uint8)
NAMES = ["tulip", "daisy"]


def create_features():
    return tfds.features.FeaturesDict(
        {
            "image": tfds.features.Image(shape=(None, None, 3)),
            "label": tfds.features.ClassLabel(names=NAMES),
            "size": tfds.features.ClassLabel(num_classes=3),
        }
    )


def generate_records(rows, labelled=True):
    return [(row, {"image": IMAGES[row], "label": row % 2 if labelled else -1, "size": row % 3}) for row in rows]


class LocalFlowers(tfds.core.GeneratorBasedBuilder):
    """A dataset whose download succeeds or fails as configured, without a network."""

    VERSION = tfds.core.Version("1.0.0")
    failure = url = None

    def _info(self):
        return tfds.core.DatasetInfo(builder=self, features=create_features())

    def _split_generators(self, dl_manager):
        if self.failure:
            raise self.failure
        if self.url:
            dl_manager.download(self.url)
        return {"train": self._generate_examples()}

    def _generate_examples(self):
        yield from generate_records(range(20))


@pytest.fixture(scope="module")
def prepared_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tfds")
    splits = {"train": generate_records(range(20)), "test": generate_records(range(20, 30), labelled=False)}
    tfds.dataset_builders.store_as_tfds_dataset("tiny_flowers", "1.0.0", create_features(), splits, data_dir=directory)
    return directory


@pytest.fixture(autouse=True)
def data_directory(prepared_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(shutil.copytree(prepared_directory, tmp_path / "tfds")))
    return tmp_path / "tfds"


def test_each_image_keeps_its_pixels_and_its_label_name(open_data):
    dataset = open_data(tfds="tiny_flowers")
    pixels = load_pixels(dataset.examples, ImageFormat(image_size=(8, 8), resize="crop"))
    actual = {image.tobytes(): example.label for image, example in zip(pixels, dataset.examples, strict=True)}
    assert actual == {IMAGES[row].tobytes(): NAMES[row % 2] for row in range(20)}
    assert dataset.classes == ("daisy", "tulip")


def test_unlabelled_test_split_is_replaced_by_new_one(open_data):
    dataset = open_data(tfds="tiny_flowers:1.0.0")
    assert dataset.counts == {"train": 14, "validation": 2, "test": 4}
    assert dataset.notes == ("The test split of tiny_flowers has no labels and is left out.",)


def test_another_label_can_be_chosen_and_given_splits_are_kept(open_data):
    dataset = open_data(tfds="tiny_flowers", label="size")
    assert dataset.classes == ("0", "1", "2")
    assert {example.path for example in dataset.split("test")} == {f"tiny_flowers/test/{row}" for row in range(10)}
    with pytest.raises(InputError, match=r'data\.label: .*Did you mean "size"'):
        open_data(tfds="tiny_flowers", label="sise")


def test_set_is_prepared_when_missing_and_prints_no_result(open_data, capsys):
    assert open_data(tfds="local_flowers").counts == {"train": 14, "validation": 2, "test": 4}
    assert capsys.readouterr().out == ""


def test_failed_download_reports_the_cause_and_manual_steps(open_data, monkeypatch):
    monkeypatch.setattr(LocalFlowers, "failure", tfds.download.DownloadError("wrong checksum " + "detail " * 500))
    with pytest.raises(InputError, match=r"wrong checksum(.|\n)*downloads/manual") as raised:
        open_data(tfds="local_flowers")
    assert len(str(raised.value)) < 1000


@pytest.mark.parametrize(("is_listening", "cause"), [(False, "refused"), (True, "timed out")])
def test_unreachable_host_fails_without_long_backoff(is_listening, cause, open_data, monkeypatch):
    delays = []
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("urllib3.Retry.sleep", lambda retry, response=None: delays.append(retry.get_backoff_time()))
    monkeypatch.setattr("kerasrecipes.data.sources.tfds._READ_TIMEOUT_SECONDS", 0.05)
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if is_listening:
            server.listen()
        monkeypatch.setattr(LocalFlowers, "url", f"http://127.0.0.1:{server.getsockname()[1]}/flowers.zip")
        with pytest.raises(InputError, match=rf"{cause}(.|\n)*downloads/manual"):
            open_data(tfds="local_flowers")
    assert 0 < sum(delays) < 2


@pytest.mark.parametrize(
    ("name", "message"),
    [("tf_flower", 'Did you mean "tf_flowers"'), ("someone:flowers", "community set"), ("a b", "expected NAME")],
)
def test_invalid_name_raises_with_the_cause(open_data, name, message):
    with pytest.raises(InputError, match=message):
        open_data(tfds=name)


def test_truncated_record_file_raises_with_its_path(open_data, data_directory):
    (file,) = data_directory.glob("*/*/*train.tfrecord*")
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(InputError, match=f"{file.name} is damaged"):
        open_data(tfds="tiny_flowers")


def test_prepared_set_needs_neither_tensorflow_nor_network():
    code = """if True:
        import sys
        from kerasrecipes.data.loader import open_dataset
        from kerasrecipes import load_recipe

        def reject_network_access(event, arguments):
            if event in ("socket.connect", "socket.getaddrinfo"):
                sys.exit(event)

        sys.addaudithook(reject_network_access)
        open_dataset(load_recipe({"data": {"tfds": "tiny_flowers"}}))
        sys.exit("tensorflow" in sys.modules)
    """
    subprocess.run([sys.executable, "-c", code], check=True)
