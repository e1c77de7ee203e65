import errno
import hashlib
import os
import time
from pathlib import Path

import pytest

from kerasrecipes.data.file_scanner import find_images
from kerasrecipes.data.pixel_loader import load_pixels
from kerasrecipes.errors import InputError
from kerasrecipes.images import decoder
from kerasrecipes.storage.cache import Shard, clear_cache, get_shared_store
from kerasrecipes.storage.record import ImageFormat


@pytest.fixture
def checked_contents(photos, monkeypatch):
    """Backdate the images so that they are cached, and collect the content of each file that a scan reads."""
    for file in photos.glob("*/*"):
        os.utime(file, (1e9, 1e9))
    contents, check_image = [], decoder.check_image
    monkeypatch.setattr(decoder, "check_image", lambda content: (contents.append(content), check_image(content)))
    return contents


def assert_digests_match(photos):
    examples, _ = find_images([photos])
    assert {example.path: example.digest for example in examples} == {
        str(file): hashlib.sha256(file.read_bytes()).hexdigest() for file in photos.glob("*/*")
    }


def test_images_are_listed_in_natural_order_with_their_given_paths(photos, monkeypatch):
    monkeypatch.chdir(photos)
    Path("red/broken.png").touch()
    examples, skipped = find_images([Path("blue/3.png"), Path("red")])
    assert [example.path for example in examples] == ["blue/3.png", *(f"red/{index}.png" for index in range(12))]
    assert [(file.path, file.reason) for file in skipped] == [("red/broken.png", "is empty")]


def test_finding_no_image_is_an_error(tmp_path):
    (tmp_path / "notes.txt").write_text("text")
    for name, message in [("absent", "does not exist"), (".", "no readable image"), ("notes.txt", "is not a JPEG")]:
        with pytest.raises(InputError, match=message):
            find_images([tmp_path / name])


def test_only_changed_files_are_read_again(photos, checked_contents):
    assert_digests_match(photos)
    checked_contents.clear()
    file, other = photos / "red" / "0.png", (photos / "red" / "1.png").read_bytes()
    file.write_bytes(other)
    assert_digests_match(photos)
    assert checked_contents == [other]


def test_a_file_replaced_by_one_of_the_same_size_and_date_is_read_again(photos, checked_contents):
    file = photos / "red" / "0.png"
    content = file.read_bytes()
    for suffix in (b"a", b"b"):
        time.sleep(0.02)  # longer than a tick of the file system's clock
        file.write_bytes(content + suffix)
        os.utime(file, (1e9, 1e9))
        assert_digests_match(photos)


def test_a_damaged_store_is_replaced(photos, checked_contents, cache_directory):
    find_images([photos])
    (shard,) = cache_directory.rglob("*.shard")
    shard.write_bytes(b"damaged" * 1000)
    assert_digests_match(photos)
    checked_contents.clear()
    assert_digests_match(photos)
    assert checked_contents == []


def test_a_corrupt_cached_digest_is_recomputed(photos, checked_contents, cache_directory):
    examples, _ = find_images([photos])
    (store,) = cache_directory.rglob("*.shard")
    store.write_bytes(store.read_bytes().replace(examples[0].digest.encode(), b"0" * 64))
    assert_digests_match(photos)


def test_scan_succeeds_with_an_unwritable_cache(photos, checked_contents, cache_directory):
    get_shared_store().directory.write_text("a file in place of the directory")
    assert_digests_match(photos)


def test_scan_succeeds_with_a_full_disk(photos, checked_contents, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Shard, "write", fail)
    assert_digests_match(photos)


def test_clearing_the_cache_removes_the_digests(photos, checked_contents):
    find_images([photos])
    assert clear_cache() > 0
    find_images([photos])
    assert len(checked_contents) == 2 * 36


def test_a_file_that_changes_after_the_scan_is_not_read_under_its_old_digest(photos):
    examples, _ = find_images([photos / "red"])
    (photos / "red" / "1.png").replace(photos / "red" / "0.png")
    for example, message in zip(examples, [r"0\.png changed", r"1\.png cannot be read"], strict=False):
        with pytest.raises(InputError, match=message):
            load_pixels([example], ImageFormat(image_size=(8, 8), resize="crop"))
