import json

import pytest

from kerasrecipes import InputError
from kerasrecipes.storage.record import read_result
from kerasrecipes.system.atomic_io import write_text


@pytest.mark.parametrize("name", ["missing/table.csv", "directory"])
def test_failed_write_names_the_target_and_leaves_no_partial_file(tmp_path, name):
    (tmp_path / "directory").mkdir()
    with pytest.raises(OSError) as caught:
        write_text(tmp_path / name, "text")
    assert caught.value.filename == str(tmp_path / name)
    assert "partial" not in str(caught.value)
    assert list(tmp_path.iterdir()) == [tmp_path / "directory"]


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"format": "csv"}', '{"format": 1, "model": "resnet"}'])
def test_foreign_result_file_raises_input_error(tmp_path, text):
    (tmp_path / "result.json").write_text(text)
    with pytest.raises(InputError, match="not written by kerasrecipes"):
        read_result(tmp_path)


@pytest.mark.parametrize("changes", [{"recipe": {"data": {}}}, {"backbone": {"revision": "main"}}, {"classes": None}])
def test_damaged_field_raises_input_error(small_run, tmp_path, changes):
    (tmp_path / "result.json").write_text(json.dumps(small_run.result.model_dump() | changes))
    with pytest.raises(InputError, match="is damaged"):
        read_result(tmp_path)
