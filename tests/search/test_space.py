import subprocess
import sys
from pathlib import Path

import pytest

import kerasrecipes
from kerasrecipes import InputError
from kerasrecipes.commands.search.space import read_space


def parse_space(recipe, space, tuner="random"):
    return read_space(kerasrecipes.load_recipe(recipe | {"search": {"tuner": tuner, "space": space}}))[0]


def test_every_error_is_reported_with_its_line_before_keras_is_imported(in_tmp_path):
    Path("r.yaml").write_text(
        "data: {folder: photos}\n"
        "search:\n"
        "  space:\n"
        "    training.learning_rat: [1e-3]\n"
        "    model.head.dropout: {min: 0.5, max: 0.1}\n"
        "    training.optimizer: [adam, sdg]\n"
        "    data.split.seed: [1, 2]\n"
        "    training.monitor: [loss]\n"
        "    model.head.activation: [relu, tanh]\n"
        "    training.epochs: {min: 1.5, max: 4}\n"
    )
    script = "import sys, kerasrecipes.cli as c\ntry: c.main()\nfinally: print('keras' in sys.modules)"
    process = subprocess.run([sys.executable, "-c", script, "search", "r.yaml"], capture_output=True, text=True)
    assert (process.returncode, process.stdout) == (2, "False\n")
    expected = ["learning_rate", "min below max", '"sgd"', "share their images", "one metric", "no effect", "whole"]
    for line_number, (line, fragment) in enumerate(zip(process.stderr.splitlines(), expected, strict=True), 4):
        assert line.startswith(f"r.yaml:{line_number}: ") and fragment in line
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ({"training": [{"monitor": "loss"}]}, "one metric"),
        ({"data": [{"limit": 5}]}, "share their images"),
        ({"training.epochs": []}, "at least one choice"),
        ({"training.epochs": {"min": 1, "max": 4, "step": 0.5}}, "step: expected a whole number"),
        ({"training.epochs": {"min": 1, "max": 4, "sclae": "log"}}, 'Did you mean "scale"'),
        ({"model.head.dropout": {"min": 0, "max": 0.5, "scale": "log"}}, "min above 0"),
        ({"phases.top.epochs": [1]}, 'no phase "top"'),
    ],
)
def test_invalid_space_is_rejected(tiny_recipe, space, message):
    with pytest.raises(InputError, match=message):
        parse_space(tiny_recipe, space)


def test_value_must_be_valid_in_only_one_combination(tiny_recipe):
    space = {"model.head.units": [[], [4, 4]], "model.head.activation": ["tanh"], "model.head.dropout": [[0.1, 0.2]]}
    assert parse_space(tiny_recipe, space).keys() == space.keys()


def test_key_type_determines_whether_a_range_is_integer(tiny_recipe):
    space = parse_space(
        tiny_recipe,
        {
            "augment.rotation": {"min": 0, "max": 1},
            "training.batch_size": {"min": 8, "max": 64, "scale": "log", "step": 2},
            "model.head.units": {"min": 1, "max": 3},
            "model.head.dropout": {"min": 0, "max": 0.3, "step": 0.1},
        },
        tuner="grid",
    )
    assert [[dimension.get_value(index) for index in range(dimension.size)] for dimension in space.values()] == [
        [0, 0.25, 0.5, 0.75, 1],
        [8, 16, 32, 64],
        [1, 2, 3],
        [0, 0.1, 0.2, 0.3],
    ]
