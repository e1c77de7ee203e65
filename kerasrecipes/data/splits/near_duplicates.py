"""Near-duplicate detection on image signatures: resized, re-encoded, flipped and squared copies, and video frames.

No fixed threshold works, as two solar cells are closer than a photo and its thumbnail. Near-duplicates are
single-linkage clusters whose longest link is several times shorter than the distance to any other image.
"""

import hashlib
import zlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from operator import attrgetter

import numpy as np

from kerasrecipes.data import memoize
from kerasrecipes.data.dataset import Example
from kerasrecipes.data.signatures import SIGNATURE_VERSION, THUMBNAIL_SIDE, Signatures
from kerasrecipes.storage.cache import RowType

# Increment with any change here that can change a result.
_CACHE_VERSION = f"copies 5 {SIGNATURE_VERSION}"

# What clustering needs of one distinct image. `label` and `class` are checksums, and 0 if unknown.
RECORD_DTYPE = np.dtype([
    ("digest", "S64"),
    ("grey", "u1", (THUMBNAIL_SIDE, THUMBNAIL_SIDE)),
    ("centre", "u1", (THUMBNAIL_SIDE, THUMBNAIL_SIDE)),
    ("encoding", "<u4"),  # 0 if the image has no signature
    ("label", "<u4"),
    ("class", "<u4"),  # equals `label` in single-label classification, and is constant in other tasks
])  # fmt: skip

# Distances are between unit vectors, so unrelated photos are about 1.2 apart.
MAX_LINK_DISTANCE = 0.55
MAX_LINK_DISTANCE_FOR_MIXED_LABELS = 0.25
MAX_GAP = 1.125  # longer edges are dropped
MIN_GAP_RATIO = 1.3
MIN_GAP_RATIO_FOR_SAME_ENCODING = 2.5  # a copy seldom has the size, format and quality of its original
# A large cluster with one label that is far from all other images is a scene, in which the camera or objects may move.
MIN_SCENE_SIZE, MIN_SCENE_GAP, MAX_SCENE_LINK_DISTANCE = 30, 0.6, 0.75
MIN_SCENE_SIZE_FOR_NOTE = 10  # smaller ones occur among unrelated images
MIN_DISTANCE = 0.003  # rounding error
NEIGHBOUR_COUNT = 8
SMALL_GROUP_SIZE = 4  # clusters of up to this many labelled images are exempt from the class fraction limits
# A cluster above these fractions of its classes is a shared layout, such as a form or a fixed camera's background.
MAX_CLASS_FRACTION, MAX_CLASS_FRACTION_FOR_MIXED_LABELS = 0.9, 0.2
_MIN_LABEL_PURITY = 0.9
_PROFILE_WEIGHT = 0.2
_MIN_CONTRAST = 0.5  # standard deviation in grey levels
_INDEX_FREQUENCIES, _DESCRIPTOR_FREQUENCIES = 6, 16  # per axis
# KDTree's approximation factor. A copy is so much nearer than other images that it is still found.
_EPSILON, _LARGE_EPSILON, _MIN_COUNT_FOR_LARGE_EPSILON = 2, 5, 30_000
_INITIAL_RADIUS, _SUBSAMPLE_STEP = 0.05, 5
_CHUNK_SIZE = 4096


def find_copies(examples: Sequence[Example], signatures: Signatures | None = None) -> list[list[Example]]:
    """Return the examples of each cluster of near-duplicates, ordered by digest."""
    return _list_clusters(examples, signatures, 0)


def find_shared_layouts(examples: Sequence[Example], signatures: Signatures | None = None) -> list[list[Example]]:
    """Return the clusters that `find_copies` omits: they fill a class, have mixed labels, or are small and loose."""
    return _list_clusters(examples, signatures, 1)


def build_records(examples: Sequence[Example], signatures: Signatures | None = None) -> np.ndarray:
    """Return a `RECORD_DTYPE` for each distinct digest in `examples`, sorted by digest."""
    by_digest = {example.digest: example for example in sorted(examples, key=attrgetter("digest", "label"))}
    distinct = list(by_digest.values())
    signatures = signatures or Signatures(distinct)
    records, indices = np.zeros(len(distinct), RECORD_DTYPE), signatures.get_indices(distinct)
    records["digest"] = list(by_digest)
    for field in ("grey", "centre", "encoding"):
        records[field] = signatures.rows[field][indices]
    records["label"] = [zlib.crc32(example.label.encode(errors="backslashreplace")) for example in distinct]
    records["class"] = np.where([example.tags is None for example in distinct], records["label"], 1)
    return records


def cluster_records(records: np.ndarray) -> np.ndarray:
    """Return two rows: the smallest index in each record's near-duplicate cluster, and in its shared layout."""
    key = hashlib.sha256(records.view(np.uint8).data).hexdigest()
    with memoize.open_table(f"{_CACHE_VERSION} {len(records)}", RowType((2, len(records)), "int32")) as table:
        with suppress(OSError):
            if table and not table.find_missing([key]):
                return np.asarray(table.read([key])[0])
        views = ("grey",) if np.array_equal(records["grey"], records["centre"]) else ("grey", "centre")
        by_view = np.hstack([_select_clusters(*_find_links(records[view]), records) for view in views])
        indices = np.tile(np.arange(len(records)), len(views))
        roots = np.stack([_find_roots(np.stack([indices, row], axis=1), len(records)) for row in by_view])
        with suppress(OSError):
            if table:
                table.add(key, roots)
    return roots


def _list_clusters(examples: Sequence[Example], signatures: Signatures | None, row_index: int) -> list[list[Example]]:
    if len(examples) < 2:
        return []
    records = build_records(examples, signatures)
    roots = cluster_records(records)[row_index]
    clustered = np.bincount(roots)[roots] > 1
    root_by_digest = dict(zip(records["digest"][clustered].astype(str), roots[clustered].tolist(), strict=True))
    clusters = defaultdict(list)
    for example in sorted(examples, key=attrgetter("digest", "path")):
        if example.digest in root_by_digest:
            clusters[root_by_digest[example.digest]].append(example)
    return list(clusters.values())


def _find_roots(pairs: np.ndarray, node_count: int) -> np.ndarray:
    """Return the smallest node of each node's connected component in the graph with the edges `pairs`."""
    from scipy.sparse import coo_array, csgraph

    _, components = csgraph.connected_components(coo_array((np.ones(len(pairs)), pairs.T), shape=(node_count,) * 2))
    return np.unique(components, return_index=True)[1][components].astype(np.int32)


def _compute_descriptors(thumbnails: np.ndarray) -> np.ndarray:
    """Return unit-length weighted DCTs, which brightness and contrast do not change. A flip only changes signs."""
    steps = np.arange(THUMBNAIL_SIDE)
    basis = np.cos(np.pi * np.outer(steps[:_DESCRIPTOR_FREQUENCIES], steps + 0.5) / THUMBNAIL_SIDE).astype(np.float32)
    # Low frequencies hold most of the energy, and higher ones most of what distinguishes two images.
    weights = np.hypot(*np.ogrid[:_DESCRIPTOR_FREQUENCIES, :_DESCRIPTOR_FREQUENCIES]).astype(np.float32) ** 0.5
    # Row 0 and column 0 are the column and row means, which all frames of a line-scan camera share.
    weights[0] *= _PROFILE_WEIGHT
    weights[:, 0] *= _PROFILE_WEIGHT
    descriptors = basis @ thumbnails.astype(np.float32) @ basis.T * weights
    return descriptors / np.sqrt((descriptors**2).sum(axis=(1, 2), keepdims=True))


def _find_links(thumbnails: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the edges of an approximate nearest-neighbour graph, [edge_count, 2], and their ascending distances."""
    from scipy.spatial import KDTree

    shape = (len(thumbnails), _DESCRIPTOR_FREQUENCIES, _DESCRIPTOR_FREQUENCIES)
    descriptors, is_active = np.zeros(shape, np.float32), np.zeros(len(thumbnails), bool)
    for start in range(0, len(thumbnails), _CHUNK_SIZE):
        contrast = thumbnails[start : start + _CHUNK_SIZE].std(axis=(1, 2), dtype=np.float32)
        indices = start + np.flatnonzero(contrast > _MIN_CONTRAST)
        descriptors[indices], is_active[indices] = _compute_descriptors(thumbnails[indices]), True

    # The index points are invariant to all eight flips and right-angle rotations.
    coarse = abs(descriptors[:, :_INDEX_FREQUENCIES, :_INDEX_FREQUENCIES])
    transposed = coarse.transpose(0, 2, 1)
    points = np.where(np.tri(_INDEX_FREQUENCIES), np.maximum(coarse, transposed), np.minimum(coarse, transposed))
    points = points.reshape(len(points), -1)[:, 1:]
    points += np.random.default_rng(0).random(points.shape, np.float32) * 1e-5  # KDTree cannot split equal points

    def find_neighbours(queries: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        epsilon = _EPSILON if len(targets) < _MIN_COUNT_FOR_LARGE_EPSILON else _LARGE_EPSILON
        count = min(NEIGHBOUR_COUNT + 1, len(targets))
        _, nearest = KDTree(points[targets]).query(points[queries], count, eps=epsilon)
        edges = np.stack([queries.repeat(count), targets[nearest].ravel()], axis=1)
        chunks = (edges[start : start + _CHUNK_SIZE] for start in range(0, len(edges), _CHUNK_SIZE))
        return edges, np.concatenate([_compute_distances(*descriptors[chunk.T]) for chunk in chunks])

    # All neighbours of a frame are frames of its own scene. So dense components are contracted to one node, from the
    # smallest neighbourhood radius up, and queried again, which finds the rest of the scene and its gap to the others.
    pairs, distances = np.empty((0, 2), np.int32), np.empty(0, np.float32)
    is_contracted, radii, max_radius = np.empty(0, bool), np.full(len(points), np.inf), _INITIAL_RADIUS
    queries = active = np.flatnonzero(is_active).astype(np.int32)
    component_sizes = np.ones(len(points), np.int64)
    while len(active) > 1 and (len(queries) or max_radius < MAX_SCENE_LINK_DISTANCE):
        if len(queries):
            new_pairs, new_distances = find_neighbours(queries, active)
            radii[queries] = new_distances.reshape(len(queries), -1).max(axis=1)
            pairs, distances = np.concatenate([pairs, new_pairs]), np.concatenate([distances, new_distances])
            is_contracted = np.pad(is_contracted, (0, len(new_pairs)))
        max_radius = min(2 * max_radius, MAX_SCENE_LINK_DISTANCE)
        is_contracted |= (radii[pairs[:, 0]] < max_radius) & (distances <= 2 * radii[pairs[:, 1]])
        roots = _find_roots(pairs[is_contracted], len(points))
        previous_sizes, component_sizes = component_sizes, np.bincount(roots, minlength=len(points))
        queries, active = np.flatnonzero(component_sizes > previous_sizes).astype(np.int32), np.unique(roots[active])

    # A component's one node can be far from the adjacent component. The neighbours in a subsample bridge the two.
    if len(sample := np.unique(pairs[is_contracted])[::_SUBSAMPLE_STEP]) > 1:
        new_pairs, new_distances = find_neighbours(sample, sample)
        pairs, distances = np.concatenate([pairs, new_pairs]), np.concatenate([distances, new_distances])

    pairs = np.sort(pairs, axis=1).astype(np.int64)
    _, unique = np.unique(pairs[:, 0] * len(points) + pairs[:, 1], return_index=True)
    unique = unique[(distances[unique] < MAX_GAP) & (pairs[unique, 0] != pairs[unique, 1])]
    order = unique[np.argsort(distances[unique], kind="stable")]
    return pairs[order], distances[order]


def _compute_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the distance from each descriptor in `first` to the nearest flip or rotation of the one in `second`."""
    signs = (np.ones(_DESCRIPTOR_FREQUENCIES, np.float32), (-1) ** np.arange(_DESCRIPTOR_FREQUENCIES, dtype=np.float32))
    flips = np.stack([np.outer(vertical, horizontal).ravel() for vertical in signs for horizontal in signs], axis=1)
    products = [(first * other).reshape(len(first), -1) @ flips for other in (second, second.transpose(0, 2, 1))]
    return np.sqrt(np.maximum(2 - 2 * np.hstack(products).max(axis=1), MIN_DISTANCE**2)).round(4)


def _select_clusters(pairs: np.ndarray, distances: np.ndarray, records: np.ndarray) -> np.ndarray:
    """Run single linkage over the sorted edges, and return its isolated clusters as `cluster_records` does."""
    encodings, labels, classes = (records[field].tolist() for field in ("encoding", "label", "class"))
    class_sizes = Counter(classes)
    roots = np.tile(np.arange(len(records), dtype=np.int32), (2, 1))
    cluster_ids = list(range(len(records)))
    members: dict[int, list[int]] = {}
    longest_links: dict[int, float] = {}

    def record_if_isolated(cluster_id: int, gap: float) -> None:
        longest_link = longest_links.get(cluster_id, np.inf)
        if longest_link > min(MAX_SCENE_LINK_DISTANCE, gap / MIN_GAP_RATIO):
            return
        indices = members[cluster_id]
        has_same_encoding = len({encodings[index] for index in indices}) < len(indices)
        max_link = gap / MIN_GAP_RATIO_FOR_SAME_ENCODING if has_same_encoding else MAX_LINK_DISTANCE
        is_tight = longest_link <= max_link
        if not (is_tight or (len(indices) >= MIN_SCENE_SIZE_FOR_NOTE and gap >= MIN_SCENE_GAP)):
            return
        targets = Counter((classes[index], labels[index]) for index in indices if classes[index])
        if targets.total() <= SMALL_GROUP_SIZE or (not is_tight and len(indices) < MIN_SCENE_SIZE):
            is_joined = is_tight
        elif (count := max(targets.values())) >= _MIN_LABEL_PURITY * targets.total():
            class_id, _ = max(targets, key=targets.__getitem__)
            is_joined = count <= MAX_CLASS_FRACTION * class_sizes[class_id]
        else:
            total = sum(class_sizes[class_id] for class_id in {class_id for class_id, _ in targets})
            is_small = targets.total() <= MAX_CLASS_FRACTION_FOR_MIXED_LABELS * total
            is_joined = is_tight and is_small and longest_link <= MAX_LINK_DISTANCE_FOR_MIXED_LABELS
        if is_joined or targets.total() > SMALL_GROUP_SIZE:
            roots[0 if is_joined else 1, indices] = min(indices)

    for start in range(0, len(pairs), _CHUNK_SIZE):
        chunk = slice(start, start + _CHUNK_SIZE)
        for (first, second), distance in zip(pairs[chunk].tolist(), distances[chunk].tolist(), strict=True):
            if cluster_ids[first] != cluster_ids[second]:
                small, large = sorted((cluster_ids[first], cluster_ids[second]), key=lambda i: len(members.get(i, ())))
                record_if_isolated(small, distance)
                record_if_isolated(large, distance)
                moved = members.pop(small, [small])
                members.setdefault(large, [large]).extend(moved)
                longest_links[large] = distance
                for index in moved:
                    cluster_ids[index] = large
    for cluster_id in members:
        record_if_isolated(cluster_id, MAX_GAP)
    return roots
