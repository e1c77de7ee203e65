import json

import keras
import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from kerasrecipes import InputError, load_recipe
from kerasrecipes.recipe.document import dump_yaml
from kerasrecipes.recipe.schema import OPTIMIZERS
from kerasrecipes.recipe.serialization import serialize_recipe

MINIMAL_RECIPE = "data: {folder: photos}\n"
TWO_PHASE_RECIPE = (
    MINIMAL_RECIPE + "model: {backbone: vgg16}\nphases:\n  warm_up: {epochs: 3}\n  top: {unfreeze: block5}\n"
)


@pytest.fixture
def write_recipe(tmp_path):
    def write_recipe(text, name="recipe.yaml"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    return write_recipe


def get_load_error(*arguments):
    with pytest.raises(InputError) as error_info:
        load_recipe(*arguments)
    return str(error_info.value)


def test_minimal_recipe_resolves_to_frozen_dinov2(write_recipe, tmp_path):
    recipe = load_recipe(write_recipe(MINIMAL_RECIPE))
    assert recipe.data.folder == tmp_path / "photos"
    assert (recipe.model.backbone, recipe.model.head.pooling) == ("dinov2_small", "attention")
    assert recipe.data.image_size == (224, 224)
    assert [phase.unfreeze for phase in recipe.phases.values()] == ["none"]


def test_all_errors_are_reported_with_lines_and_suggestions(write_recipe):
    path = write_recipe(
        "data:\n  folder: photos\n  resize: strech\nmodel:\n  backbone: vgg16\n  haed: {}\n"
        "phases:\n  top:\n    unfreeze: block6\n    epochs: many\nepochs: 3\n"
    )
    lines = get_load_error(path).replace(f"{path}:", "").splitlines()
    assert lines[0] == '3: data.resize: expected crop, pad or stretch, found "strech". Did you mean "stretch"?'
    assert lines[1] == '6: model.haed: unknown key. Did you mean "head"?'
    assert lines[2] == '9: phases.top.unfreeze: vgg16 has no stage "block6". Did you mean "block5"?'
    assert lines[4] == '10: phases.top.epochs: expected a whole number, found "many".'
    assert lines[5] == '11: epochs: unknown key. Did you mean "training.epochs"?'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "found nothing"),
        ("seed: 1", "data: this key is required"),
        ("dta: {folder: x}", 'Did you mean "data"'),
        ("data: {}", "expected one of folder, table, tfds, arrays, found none"),
        ("data: {folder: a, table: b}", "found folder and table"),
        ("data: {folder: {trian: a}}", 'Did you mean "train"'),
        ("data: {folder: a, limit: 0}", "greater than or equal to 1"),
        ("data: {folder: a, split: {validation: 0.5, test: 0.5}}", "nothing to train on"),
        ("data: {folder: a, image_size: 100}", "98 and 112"),
        ("data: {folder: a, limit: {train:50}}", "a space after the colon"),
        ("data: {folder: a, relabel: {b: null}}", "use data.drop"),
        (MINIMAL_RECIPE + "training: {optimizer: {name: sgd, decay: 1e-6}}", "Keras ignores decay"),
        ("data: {folder: a, image_size: 28}\nmodel: {backbone: vgg16}", "at least 32 pixels, found 28"),
        ("data:\n\tfolder: a", "not tabs"),
        (MINIMAL_RECIPE + "seed: 1\nseed: 2", ":3: seed: given twice, first on line 2"),
        (MINIMAL_RECIPE + "sede:", 'Did you mean "seed"'),
        (MINIMAL_RECIPE + "model: {backbone: resnet81}", 'Did you mean "resnet18"'),
        (MINIMAL_RECIPE + "model: {head: {units: [8], dropout: [0.1, 0.2]}}", "one for each of the 1 hidden"),
        (MINIMAL_RECIPE + "training: {optimizer: adma}", 'Did you mean "adam"'),
        (MINIMAL_RECIPE + "training: {learning_rate: .nan}", "training.learning_rate"),
        (MINIMAL_RECIPE + "phases: {a: {unfreeze: 120%}}", "0% to 100%"),
        (MINIMAL_RECIPE + "phases: {a: {cache: false}}", 'Did you mean "training.cache"'),
        (MINIMAL_RECIPE + "phases:\n  a:\n", "Write {} for the defaults"),
        (MINIMAL_RECIPE + "extends: nowhere.yaml", ':2: extends: No file "nowhere.yaml"'),
        (MINIMAL_RECIPE + "extends: recipe.yaml", "extending itself"),
        (MINIMAL_RECIPE + "seed: !!python/object/apply:os.getpid []", "expected plain data"),
        (MINIMAL_RECIPE.encode("utf-16"), "UTF-8"),
        ("data:\nfolder: a", ":1: data: this key is required"),
        (r'data: {folder: "C:\Users\me"}', "single quotes"),
        (r'data: {folder: "photos\001"}', "single quotes"),
        ("data: {folder: a, pixel_range: [4095]}", "expected [black, white], found [4095]"),
        ("data: {folder: a, pixel_range: [0, 1, 2]}", "expected [black, white], found [0, 1, 2]"),
        (MINIMAL_RECIPE + "model: resnet18", "Its keys are backbone, "),
        pytest.param(f"a: &a {'x' * 100_000}\nb: [{'*a, ' * 100}]", "once aliases are expanded", id="long aliases"),
    ],
)
def test_invalid_recipe_error_names_the_cause(write_recipe, text, message):
    assert message in get_load_error(write_recipe(text))


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("data: {folder: a, label: species}", "data.label"),
        (MINIMAL_RECIPE + "model: {head: {activation: gelu}}", "model.head.activation"),
        (MINIMAL_RECIPE + "augment: {views: 2}", "augment.views"),
        (MINIMAL_RECIPE + "augment: {flip: both}\nphases: {a: {augment: false}}", "augment.flip"),
        (MINIMAL_RECIPE + "phases: {a: {augment: true}}", "phases.a.augment"),
        (MINIMAL_RECIPE + "phases: {a: {train_batch_norm: true}}", "phases.a.train_batch_norm"),
        (MINIMAL_RECIPE + "training: {epochs: 3}\nphases: {a: {epochs: 4}}", "training.epochs"),
        (MINIMAL_RECIPE + "model: {layers: [Flatten], weights: random}", "model.weights"),
        (MINIMAL_RECIPE + "model: {layers: [Flatten]}\nphases: {a: {unfreeze: none}}", "phases.a.unfreeze"),
    ],
)
def test_unused_key_is_an_error_unless_inherited(write_recipe, text, key):
    path = write_recipe(text)
    assert f"{key}: has no effect" in get_load_error(path)
    assert f"{key}: has no effect" in get_load_error(path, ["seed=1"])
    assert load_recipe(write_recipe("extends: recipe.yaml\nseed: 4", "child.yaml")).seed == 4


def test_override_may_make_file_keys_unused_but_not_other_overrides(write_recipe):
    path = write_recipe(MINIMAL_RECIPE + "model: {head: {units: [8], activation: gelu}}")
    recipe = load_recipe(path, ["model.head.units=[]"])
    assert load_recipe(recipe, ["seed=2"]).model.head.units == ()
    assert "has no effect" in get_load_error(path, ["model.head.units=[]", "model.head.activation=tanh"])


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("trainng.epochs=3", 'override: trainng: unknown key. Did you mean "training"?'),
        ("data.folder=", "data.folder: expected a value after ="),
        ("data.relabel.cat=null", "use data.drop"),
        ("extends=fast", "only in a recipe"),
    ],
)
def test_invalid_override_error_names_the_cause(write_recipe, override, message):
    assert message in get_load_error(write_recipe(MINIMAL_RECIPE), [override])


def test_later_override_takes_precedence():
    def load_with_overrides(*overrides):
        return load_recipe({"data": {"folder": "a"}, "model": {"layers": ["Flatten"]}}, overrides)

    assert load_with_overrides("data.image_size=64", "data={image_size: 96}").data.image_size == (96, 96)
    assert load_with_overrides("data={image_size: 96}", "data.image_size=64").data.image_size == (64, 64)
    assert load_with_overrides("training.optimizer.beta_1=0.5", "training.optimizer=null").phases[
        "train"
    ].optimizer == {"name": "adam"}


@pytest.mark.parametrize("order", [1, -1])
def test_dependent_override_applies_in_any_order(write_recipe, order):
    path = write_recipe(MINIMAL_RECIPE)
    assert load_recipe(path, ["data.drop=[cat]", "data.folder=other"][::order]).config.is_explicit("data.drop")
    assert "data.label: has no effect" in get_load_error(path, ["data.label=species", "data.folder=other"][::order])
    assert "weights: has no effect" in get_load_error(path, ["model.weights=random", "model.layers=[Flatten]"][::order])
    recipe = load_recipe(path, ["training.optimizer.momentum=0.9", "training.optimizer=sgd"][::order])
    assert recipe.phases["train"].optimizer == {"name": "sgd", "momentum": 0.9}


def test_error_list_is_truncated_after_20_problems(write_recipe):
    lines = get_load_error(
        write_recipe(MINIMAL_RECIPE + "".join(f"{index}.jpg: cat\n" for index in range(100)))
    ).splitlines()
    assert lines[20:] == ["And 80 more."]


def test_mapping_accepts_numpy_scalars_and_rejects_objects():
    def create_dense_recipe(**arguments):
        return {"data": {"folder": "a"}, "model": {"layers": [{"Dense": arguments}]}}

    values = serialize_recipe(
        load_recipe(create_dense_recipe(units=np.int64(3)), {"training.optimizer.beta_1": np.float32(0.5)})
    )
    assert (values["model"]["layers"], values["training"]["optimizer"]["beta_1"]) == ([{"Dense": {"units": 3}}], 0.5)
    assert "found an object of type L2" in get_load_error(
        create_dense_recipe(units=3, kernel_regularizer=keras.regularizers.L2())
    )
    assert "number of epochs" in get_load_error(create_dense_recipe(units=3), {"training.early_stopping": True})


def test_unquoted_scalars_are_typed_by_the_schema(write_recipe):
    recipe = load_recipe(
        write_recipe(
            "data: {folder: a, drop: [no, on, 007, 1.10], relabel: {01: off}}\ntraining: {learning_rate: 1e-4}"
        )
    )
    assert recipe.data.drop == ("no", "on", "007", "1.10")
    assert recipe.data.relabel == {"01": "off"}
    assert recipe.phases["train"].learning_rate == 0.0001


def test_bom_crlf_and_backslashes_load_as_the_same_recipe(write_recipe):
    expected = load_recipe(write_recipe(TWO_PHASE_RECIPE.replace("photos", "my/photos")))
    windows_bytes = b"\xef\xbb\xbf" + TWO_PHASE_RECIPE.replace("photos", "my\\photos").replace("\n", "\r\n").encode()
    assert serialize_recipe(load_recipe(write_recipe(windows_bytes))) == serialize_recipe(expected)


def test_extends_merges_mappings_replaces_lists_and_keeps_phase_order(write_recipe, tmp_path):
    write_recipe(
        TWO_PHASE_RECIPE.replace("vgg16", "vgg16, head: {units: [9, 8], dropout: 0.1}") + "  all: {unfreeze: all}",
        "base/a.yaml",
    )
    recipe = load_recipe(
        write_recipe(
            "extends: base/a.yaml\nmodel: {head: {units: [7]}}\nphases: {last: {}, top: null, warm_up: {epochs: 9}}"
        )
    )
    assert recipe.data.folder == tmp_path / "base" / "photos"
    assert (recipe.model.head.units, recipe.model.head.dropout) == ((7,), (0.1,))
    assert list(recipe.phases) == ["warm_up", "all", "last"]
    assert recipe.phases["warm_up"].epochs == 9


def test_selecting_an_alternative_removes_the_inherited_keys(write_recipe, tmp_path, monkeypatch):
    path = write_recipe("data: {tfds: pets, label: species}\nmodel: {backbone: vgg16, weights: random}", "base/a.yaml")
    monkeypatch.chdir(tmp_path)
    recipe = load_recipe(path, ["data.folder=here", "model.layers=[Flatten]"])
    assert (recipe.data.tfds, recipe.data.label, recipe.data.folder) == (None, None, tmp_path / "here")
    assert recipe.model.backbone is None


def test_overriding_the_default_phase_keeps_its_other_defaults(write_recipe):
    assert load_recipe(write_recipe(MINIMAL_RECIPE), ["phases.train.epochs=5"]).phases["train"].schedule == "cosine"


def test_a_dotted_key_never_creates_a_phase(write_recipe):
    assert 'no phase "warmup". Did you mean "warm_up"?' in get_load_error(
        write_recipe(TWO_PHASE_RECIPE), ["phases.warmup.epochs=1"]
    )


def test_new_relabel_pattern_precedes_inherited_wildcard(write_recipe):
    recipe = load_recipe(write_recipe("data: {folder: a, relabel: {'*': dog}}"), ["data.relabel.Sph.nx*=cat"])
    assert list(recipe.data.relabel.items()) == [("Sph.nx*", "cat"), ("*", "dog")]


def test_optimizer_arguments_add_to_the_inherited_optimizer(write_recipe):
    overrides = ["training.optimizer.momentum=0.9", "phases.top.optimizer.nesterov=true"]
    phases = load_recipe(write_recipe(TWO_PHASE_RECIPE + "training: {optimizer: SGD}"), overrides).phases
    assert phases["warm_up"].optimizer == {"name": "sgd", "momentum": 0.9}
    assert phases["top"].optimizer == {"name": "sgd", "momentum": 0.9, "nesterov": True}


def test_optimizer_names_match_keras():
    members = {name.lower() for name, member in vars(keras.optimizers).items() if isinstance(member, type)}
    assert set(OPTIMIZERS) == members - {"optimizer", "lossscaleoptimizer", "multioptimizer", "optimizermap"}


def test_unfreezing_lowers_the_default_learning_rate(write_recipe):
    phases = load_recipe(write_recipe(TWO_PHASE_RECIPE)).phases
    assert phases["top"].learning_rate <= phases["warm_up"].learning_rate / 10


SETTINGS = st.fixed_dictionaries(
    {},
    optional={
        "seed": st.integers(0, 99),
        "data.image_size": st.integers(32, 99),
        "data.drop": st.lists(st.sampled_from(["no", "007", "1e3", "null", "a: b", "é"]), min_size=1),
        "augment.rotation": st.integers(1, 90),
        "model.head.units": st.lists(st.integers(1, 9), max_size=3),
        "training.batch_size": st.integers(1, 64),
        "training.optimizer": st.sampled_from(["sgd", {"name": "adamw", "weight_decay": 1e-5}]),
        "phases.top.learning_rate": st.floats(1e-9, 1),
        "phases.top.unfreeze": st.sampled_from(["none", "12.5%", "block2", "all"]),
    },
)


@given(SETTINGS)
def test_an_override_equals_the_same_setting_written_in_the_file(settings):
    values = yaml.safe_load(TWO_PHASE_RECIPE)
    for dotted_key, value in settings.items():
        *parents, name = dotted_key.split(".")
        section = values
        for part in parents:
            section = section.setdefault(part, {})
        section[name] = value
    arguments = [f"{key}={json.dumps(value)}" for key, value in settings.items()]
    expected = load_recipe(values).model_dump()
    assert load_recipe(yaml.safe_load(TWO_PHASE_RECIPE), settings).model_dump() == expected
    assert load_recipe(yaml.safe_load(TWO_PHASE_RECIPE), arguments).model_dump() == expected


@given(SETTINGS)
def test_null_undoes_an_override(settings):
    base = load_recipe({"data": {"folder": "a"}, "model": {"backbone": "vgg16"}, "phases": {"top": {}}})
    assert load_recipe(load_recipe(base, settings), dict.fromkeys(settings)).model_dump() == base.model_dump()


@given(SETTINGS)
def test_serialized_recipe_round_trips(tmp_path_factory, settings):
    recipe = load_recipe(yaml.safe_load(TWO_PHASE_RECIPE), settings)
    path = tmp_path_factory.getbasetemp() / "written.yaml"
    path.write_text(dump_yaml(serialize_recipe(recipe)), encoding="utf-8")
    assert load_recipe(path).model_dump(exclude={"training"}) == recipe.model_dump(exclude={"training"})


def test_extends_file_count_is_limited(write_recipe):
    for level in range(30):
        write_recipe(f"extends: [{level + 1}.yaml, {level + 1}.yaml]", f"{level}.yaml")
    write_recipe(MINIMAL_RECIPE, "30.yaml")
    assert "at most 32 files" in get_load_error(write_recipe("extends: 0.yaml"))


def test_head_phase_before_a_student_phase_is_frozen(tmp_path):
    (tmp_path / "result.json").touch()
    recipe = {"data": {"folder": "photos"}, "model": {"backbone": "resnet50", "teacher": tmp_path}}
    phases = load_recipe(recipe, {"training.learning_rate": 1e-4}).phases
    assert {name: phase.unfreeze for name, phase in phases.items()} == {"head": "none", "train": "25%"}
