import errno
import os
from pathlib import Path

import numpy as np
import pytest

import kerasrecipes
from kerasrecipes.storage.cache import RowType, get_shared_store, open_store

ROW_TYPE = RowType((250,), "float32")  # a kilobyte
KEYS = [f"key{index}" for index in range(100)]


def fill_table(store, name):
    table = store.get_table(name * 32, ROW_TYPE)
    for index, key in enumerate(KEYS):
        table.add(key, np.full(250, index))
    table.flush()
    return table


def find_missing_keys(name):
    with open_store() as store:
        return store.get_table(name * 32, ROW_TYPE).find_missing(KEYS)


def test_rows_are_read_in_key_order():
    with open_store() as store:
        fill_table(store, "a")
    with open_store() as store:
        table = store.get_table("a" * 32, ROW_TYPE)
        assert table.find_missing(["key7", "key2", "other"]) == {"other"}
        assert table.read(["key7", "key2", "key7"])[:, 0].tolist() == [7, 2, 7]


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-9], lambda data: data[:-9] + b"x" * 9, lambda data: b"x" + data]
)
def test_damaged_row_is_a_miss_and_intact_rows_stay_readable(damage):
    with open_store() as store:
        fill_table(store, "a")
    (path,) = store.stat_shards()
    path.write_bytes(damage(path.read_bytes()))
    with open_store() as store:
        table = store.get_table("a" * 32, ROW_TYPE)
        intact_keys = set(KEYS[:5]) - table.find_missing(KEYS[:5])
        assert "key99" in table.find_missing(KEYS)
        assert all(table.read([key])[0, 0] == KEYS.index(key) for key in intact_keys)
        table.add("key99", np.full(250, 99))
        table.flush()
    assert "key99" not in find_missing_keys("a")


def backdate_shards(store, seconds):
    for path, stat in store.stat_shards().items():
        os.utime(path, (stat.st_mtime - seconds,) * 2)


def test_size_limit_evicts_the_least_recently_used_shard(monkeypatch):
    monkeypatch.setenv("KERASRECIPES_CACHE_GB", "0.00025")
    for name in "ab":
        with open_store() as store:
            fill_table(store, name)
        backdate_shards(store, 10)
    assert not find_missing_keys("a")
    with open_store() as store:
        fill_table(store, "c")
    assert store.get_size_bytes() <= 250_000
    assert [bool(find_missing_keys(name)) for name in "abc"] == [False, True, False]


def test_clear_cache_keeps_pinned_shards_and_foreign_files(cache_directory):
    with open_store() as store:
        fill_table(store, "a")
        fill_table(store, "b")
    backdate_shards(store, 10)
    foreign_paths = [
        cache_directory / "notes.txt",
        store.directory / "my.pin",
        store.directory / ("a" * 32) / "mine.shard",
    ]
    for path in foreign_paths:
        path.write_text("mine")
    with open_store() as store:
        table = store.get_table("b" * 32, ROW_TYPE)
        table.find_missing(KEYS)
        assert kerasrecipes.clear_cache() > 100_000
        assert table.read(["key9"])[0, 0] == 9
    assert find_missing_keys("a") == set(KEYS)
    kerasrecipes.clear_cache()
    assert kerasrecipes.cache_usage().bytes == 0
    assert all(path.read_text() == "mine" for path in foreign_paths)


def test_stale_pin_does_not_prevent_eviction():
    with open_store() as store:
        fill_table(store, "a")
    (store.directory / "1-0123456789abcdef.pin").touch()
    kerasrecipes.clear_cache()
    assert get_shared_store().get_size_bytes() == 0


def test_unwritable_cache_falls_back_to_a_temporary_store(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("KERASRECIPES_CACHE", str(tmp_path / "file" / "cache"))
    with open_store() as store:
        assert fill_table(store, "a").read(["key3"])[0, 0] == 3
    assert not store.directory.exists()


def test_shard_of_another_user_is_skipped_by_reads_and_eviction(monkeypatch):
    """A run under sudo or in a container leaves such shards."""
    with open_store() as store:
        fill_table(store, "a")
    backdate_shards(store, 10)
    (foreign_shard,) = store.stat_shards()

    def deny_access(operation):
        def wrapper(path, *arguments, **options):
            if str(path) == str(foreign_shard):
                raise PermissionError(errno.EACCES, "Permission denied", str(path))
            return operation(path, *arguments, **options)

        return wrapper

    monkeypatch.setattr(os, "utime", deny_access(os.utime))
    monkeypatch.setattr(Path, "unlink", deny_access(Path.unlink))
    monkeypatch.setenv("KERASRECIPES_CACHE_GB", "0.00015")
    with open_store() as store:
        assert fill_table(store, "b").read(["key3"])[0, 0] == 3
    assert list(store.stat_shards()) == [foreign_shard]
    assert find_missing_keys("a") == set(KEYS)
