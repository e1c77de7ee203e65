"""The audit's analysis of embeddings."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.neighbors import NearestNeighbors

from kerasrecipes.commands.audit import labels, nearest_neighbors, similarity
from kerasrecipes.data.dataset import SPLITS, Dataset, Example


def create_clusters(count, size, deviation, width=64):
    generator = np.random.default_rng(0)
    points = np.repeat(generator.normal(size=(count, width)), size, axis=0)
    return nearest_neighbors.normalize_rows((points + generator.normal(0, deviation, points.shape)).astype(np.float32))


def create_examples(classes):
    return [Example(str(index), str(name), "train", f"{index:06}", bytes) for index, name in enumerate(classes)]


@pytest.fixture
def inverted_file(monkeypatch):
    for name, value in {"MAX_ROWS_FOR_EXACT_SEARCH": 0, "CELL_SIZE": 20, "PROBE_COUNT": 6}.items():
        monkeypatch.setattr(nearest_neighbors, name, value)


def test_blockwise_neighbors_match_scikit_learn(monkeypatch):
    monkeypatch.setattr(nearest_neighbors, "MAX_BLOCK_VALUES", 1500)
    points = create_clusters(200, 1, 0, width=8)
    distances, expected = NearestNeighbors(metric="cosine").fit(points).kneighbors()
    indices, cosines = nearest_neighbors.find_nearest_neighbors(points)
    assert np.array_equal(indices, expected)
    np.testing.assert_allclose(cosines, 1 - distances, atol=1e-5)


@pytest.mark.usefixtures("inverted_file")
def test_the_inverted_file_has_high_recall_and_is_exact_for_outliers():
    points = create_clusters(40, 50, 0.7)
    points[:10] = create_clusters(50, 1, 0)[40:]
    _, expected = NearestNeighbors(metric="cosine").fit(points).kneighbors()
    indices, cosines = nearest_neighbors.find_nearest_neighbors(points)
    assert (indices == expected).mean() > 0.95
    assert np.array_equal(indices[:10], expected[:10])
    np.testing.assert_allclose(cosines, (points[:, None] * points[indices]).sum(axis=2), atol=1e-5)


@pytest.mark.usefixtures("inverted_file")
@pytest.mark.filterwarnings("ignore:Number of distinct clusters")
def test_the_inverted_file_accepts_identical_vectors():
    indices, cosines = nearest_neighbors.find_nearest_neighbors(create_clusters(1, 300, 0))
    assert all(len({row, *others}) == 6 for row, others in enumerate(indices))
    assert cosines.min() > 0.999


def test_an_image_far_from_every_cluster_is_an_outlier():
    points = create_clusters(4, 50, 0.3)
    points[17] = create_clusters(5, 1, 0)[4]
    findings = similarity.find_outliers(
        [[example] for example in create_examples("a" * 200)], nearest_neighbors.find_nearest_neighbors(points)[1]
    )
    assert max(findings, key=lambda finding: finding.priority).path == "17"


def test_scene_links_exclude_a_class_of_similar_images():
    points, generator = create_clusters(60, 1, 0), np.random.default_rng(0)
    greys = generator.integers(0, 256, (60, 24, 24), dtype=np.uint8)
    points[:30] = create_clusters(1, 30, 0.05)
    greys[:30] = greys[0]
    points[[41, 51]], greys[41] = points[[40, 50]], greys[40]  # 51 has the embedding of 50 and another layout
    files = [[example] for example in create_examples("a" * 30 + "b" * 30)]
    links = similarity.link_by_scene(files, greys, *nearest_neighbors.find_nearest_neighbors(points))
    assert [[example.path for example in link.examples] for link in links] == [["40", "41"]]


@given(st.lists(st.tuples(st.sampled_from("ab"), st.sampled_from(SPLITS), st.sampled_from("123")), max_size=12))
def test_duplicate_match_prefers_another_label_or_split(rows):
    examples = [Example(str(index), *row, bytes, original_id="one") for index, row in enumerate(rows)]
    findings = list(similarity.find_duplicates(list(similarity.link_by_metadata(examples))))
    for example in examples:
        matches = {finding.kind: finding.examples[1] for finding in findings if finding.path == example.path}
        duplicates = [other for other in examples if other is not example and other.digest == example.digest]
        assert ("duplicate" in matches) == bool(duplicates)
        assert ("near_duplicate" in matches) == any(other.digest != example.digest for other in examples)
        assert ("leak" in matches) == any(other.split != example.split for other in examples)
        assert matches.get("leak") is None or matches["leak"].split != example.split
        assert (matches.get("duplicate", example).label != example.label) == any(
            other.label != example.label for other in duplicates
        )


def test_discriminant_matches_scikit_learn(monkeypatch):
    monkeypatch.setattr(labels, "SHRINKAGE", 0)
    points, classes = create_clusters(4, 50, 2, width=8), np.repeat(np.arange(4), 50)
    expected = LinearDiscriminantAnalysis(solver="lsqr").fit(points, classes).predict_proba(points)
    classifier = labels.fit_discriminant(labels.compute_moments(points, np.arange(200), classes, 4))
    np.testing.assert_allclose(softmax(classifier(points), axis=1), expected, atol=1e-3)


def test_swapped_labels_are_found_among_many_small_classes():
    targets = np.repeat(np.arange(150), 8)
    noisy_labels = np.where(np.arange(1200) % 50 == 0, (targets + 7) % 150, targets)
    dataset = Dataset(tuple(map(str, range(150))), tuple(create_examples(noisy_labels)))
    findings = labels.find_wrong_labels(
        dataset, create_clusters(150, 8, 0.7), lambda examples: np.array([int(example.path) for example in examples])
    )
    assert {(finding.path, finding.suggested_label) for finding in findings} == {
        (str(index), str(index // 8)) for index in range(0, 1200, 50)
    }
