from collections import Counter, defaultdict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kerasrecipes.data.dataset import Dataset, Example
from kerasrecipes.data.splits.assignment import assign_splits, create_folds, sample_examples
from kerasrecipes.data.splits.components import compute_group_ids
from kerasrecipes.errors import InputError

FRACTIONS = {"validation": 0.1, "test": 0.2}


def create_example(digest, label, group=None, split="train"):
    return Example("", label, split, str(digest), bytes, group)


def create_distinct_examples(*sizes, split="train"):
    return [
        create_example((split, label, row), str(label), split=split)
        for label, size in enumerate(sizes)
        for row in range(size)
    ]


def count_assignments(examples):
    return Counter((row.digest, row.label, row.group, row.split) for row in examples)


def get_digests(examples, split):
    return {row.digest for row in examples if row.split == split}


def assert_nothing_leaks(examples):
    splits = defaultdict(set)
    for row in examples:
        splits["image", row.digest].add(row.split)
        if row.group:
            splits["group", row.group].add(row.split)
    assert all(len(group_splits) == 1 for group_splits in splits.values())


seeds = st.integers(0, 1000)
class_sizes = st.lists(st.integers(1, 80), min_size=2, max_size=5)
fractions = st.fixed_dictionaries({"validation": st.floats(0.01, 0.45), "test": st.floats(0.01, 0.5)})
overlapping_examples = st.lists(
    st.builds(create_example, st.integers(0, 150), st.sampled_from("abc"), st.none() | st.sampled_from("stuvwxyz")),
    min_size=20,
    max_size=60,
)


@given(overlapping_examples, fractions, seeds)
def test_assignment_keeps_every_example_group_and_training_class(examples, fractions, seed):
    result = assign_splits(examples, fractions, seed)
    assert Counter((row.digest, row.label) for row in result) == Counter((row.digest, row.label) for row in examples)
    assert_nothing_leaks(result)
    assert {row.label for row in result if row.split == "train"} == {row.label for row in examples}


@given(overlapping_examples, fractions, seeds)
def test_assignment_is_independent_of_listing_order(examples, fractions, seed):
    assert count_assignments(assign_splits(examples[::-1], fractions, seed)) == count_assignments(
        assign_splits(examples, fractions, seed)
    )


@given(class_sizes, fractions, seeds)
def test_each_class_gets_its_fractions(sizes, fractions, seed):
    counts = Counter((row.label, row.split) for row in assign_splits(create_distinct_examples(*sizes), fractions, seed))
    for label, size in enumerate(sizes):
        for split, fraction in fractions.items():
            assert counts[str(label), split] == pytest.approx(fraction * size, abs=1.5)
            assert counts[str(label), split] or size < 3


@given(class_sizes, seeds)
def test_one_more_image_moves_at_most_one_other_in_each_split(sizes, seed):
    before = assign_splits(create_distinct_examples(*sizes), FRACTIONS, seed)
    after = assign_splits([*create_distinct_examples(*sizes), create_example("new", "0")], FRACTIONS, seed)
    assert all(len((get_digests(before, split) ^ get_digests(after, split)) - {"new"}) <= 1 for split in FRACTIONS)


def test_seed_changes_the_split_and_fractions_are_independent():
    baseline = assign_splits(create_distinct_examples(50, 50), FRACTIONS, 0)
    assert get_digests(assign_splits(create_distinct_examples(50, 50), FRACTIONS, 1), "test") != get_digests(
        baseline, "test"
    )
    for split, fraction in FRACTIONS.items():
        assert get_digests(assign_splits(create_distinct_examples(50, 50), {split: fraction}, 0), split) == get_digests(
            baseline, split
        )


def test_fractions_count_all_images_but_take_at_most_half_of_training():
    for test_size, expected in [(20, 10), (900, 40)]:
        result = assign_splits(
            create_distinct_examples(80) + create_distinct_examples(test_size, split="test"), {"validation": 0.1}, 0
        )
        assert (len(get_digests(result, "validation")), len(get_digests(result, "test"))) == (expected, test_size)


def test_a_copy_of_a_given_validation_image_stays_out_of_test_while_others_remain():
    copies = [create_example(row.digest, "0", split="validation") for row in create_distinct_examples(15)]
    result = assign_splits(create_distinct_examples(20) + copies, {"test": 0.1}, 0)
    assert len(get_digests(result, "test") - get_digests(copies, "validation")) == 4


@given(seeds)
def test_three_large_groups_fill_three_splits(seed):
    examples = [create_example(row, "ab"[row % 2], f"site {row % 3}") for row in range(60)]
    assert Counter(row.split for row in assign_splits(examples, FRACTIONS, seed)) == {
        "train": 20,
        "validation": 20,
        "test": 20,
    }


@given(class_sizes, st.integers(1, 100), seeds)
def test_samples_are_nested_and_keep_every_class(sizes, count, seed):
    small = sample_examples(create_distinct_examples(*sizes), count, seed, every_class=True)
    assert len(small) == min(sum(sizes), max(count, len(sizes)))
    assert len({row.label for row in small}) == len(sizes)
    assert set(small) <= set(sample_examples(create_distinct_examples(*sizes)[::-1], count + 7, seed, every_class=True))


def test_a_sample_keeps_the_proportions():
    assert Counter(
        row.label for row in sample_examples(create_distinct_examples(300, 100), 40, 0, every_class=False)
    ) == {
        "0": 30,
        "1": 10,
    }


@given(st.lists(st.integers(5, 40), min_size=2, max_size=4), st.integers(2, 5), seeds)
def test_folds_are_stratified_and_partition_all_but_the_test_split(sizes, fold_count, seed):
    pool = assign_splits(create_distinct_examples(*sizes), {"validation": 0.2}, 0)
    results = create_folds(Dataset((), (*pool, *create_distinct_examples(3, 3, split="test"))), fold_count, seed)
    validation_counts = Counter(row.digest for result in results for row in result.split("validation"))
    assert (len(results), validation_counts) == (fold_count, Counter(row.digest for row in pool))
    for result in results:
        assert {row.digest for row in result.examples} == set(validation_counts)
        counts = Counter(row.label for row in result.split("validation"))
        assert all(abs(counts[str(label)] - size / fold_count) < 1 for label, size in enumerate(sizes))


@given(overlapping_examples, seeds)
def test_folds_respect_groups_and_train_every_class(examples, seed):
    examples = [*examples, *create_distinct_examples(3)]
    for result in create_folds(Dataset((), tuple(examples)), 3, seed):
        assert_nothing_leaks(result.examples)
        assert {row.label for row in result.split("train")} == {row.label for row in examples}


def test_more_folds_than_groups_is_an_error():
    examples = tuple(create_example(row, "ab"[row % 2], f"site {row % 3}") for row in range(60))
    with pytest.raises(InputError, match="for 4 folds, found enough for 3"):
        create_folds(Dataset(("a", "b"), examples), 4, 0)


@given(seeds)
def test_a_label_that_is_never_an_images_rarest_keeps_a_training_image(seed):
    rows = [(rare, "shared") for rare in "abc"] + [(rare,) for rare in "abc"]
    examples = [
        Example("", ";".join(tags), "train", str(tags), bytes, tags=tags, rarest_label=tags[0]) for tags in rows
    ]
    result = assign_splits(examples, FRACTIONS, seed)
    assert sorted(row.digest for row in result) == sorted(row.digest for row in examples)
    assert {name for row in result if row.split == "train" for name in row.names} == {*"abc", "shared"}
    assert len(get_digests(result, "test")) >= 2


def test_group_ids_follow_chains_of_subjects_copies_and_identical_files():
    rows = [
        ("1", "p2", None),
        ("2", "p2", "x"),
        ("3", None, "x"),
        ("3", "p1", None),
        ("4", None, "y"),
        ("5", None, None),
    ]
    examples = [
        Example("", "a", "train", digest, bytes, group, original_id=original_id) for digest, group, original_id in rows
    ]
    assert compute_group_ids(examples) == ["p1", "p1", "p1", "p1", "y", "5"]


@pytest.mark.parametrize("old_test_size", [0, 20, 300])
@pytest.mark.parametrize("class_count", [2, 125])
def test_new_images_get_their_fraction_of_each_split(old_test_size, class_count):
    old = [
        *create_distinct_examples(*[3] * class_count),
        *create_distinct_examples(old_test_size, old_test_size, split="test"),
    ]
    new = [create_example(f"new {index}", str(index % class_count)) for index in range(250)]
    pins = {row.digest: row.split for row in old}
    result = assign_splits([*(create_example(row.digest, row.label) for row in old), *new], FRACTIONS, 0, pins)
    assert Counter(row.split for row in result if row.digest not in pins) == {
        "train": 175,
        "validation": 25,
        "test": 50,
    }
