"""Copies, shots of one scene, leaks and outliers."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from kerasrecipes.commands.audit.findings import Finding
from kerasrecipes.commands.audit.nearest_neighbors import NEIGHBOR_COUNT, normalize_rows, split_into_blocks
from kerasrecipes.data.dataset import Example
from kerasrecipes.data.splits.components import find_components
from kerasrecipes.data.splits.near_duplicates import SMALL_GROUP_SIZE

MIN_SCENE_COSINE = 0.97  # between embeddings
MIN_LAYOUT_CORRELATION = 0.8  # between thumbnails; it tolerates a small translation
MAX_SCENE_FRACTION = 1 / 3  # of its class
MIN_OUTLIER_DEVIATIONS = 3.5  # robust standard deviations

Files = Sequence[Sequence[Example]]  # for each distinct image, the examples that have it


class Link(NamedTuple):
    """Examples that belong in one split."""

    examples: Sequence[Example]
    kind: str | None  # the finding's kind; None if the link matters only across splits
    relation: str
    strength: float


def link_by_metadata(examples: Sequence[Example]) -> Iterator[Link]:
    """Link the examples that share a `digest`, an `original_id` or a `group`."""
    for field, kind, relation, strength in (
        ("digest", "duplicate", "identical to", 1),
        ("original_id", "near_duplicate", "from the same original as", 0.999),
        ("group", None, "in one group with", 0),
    ):
        members_by_value = defaultdict(list)
        for example in examples:
            if (value := getattr(example, field)) is not None:
                members_by_value[value].append(example)
        yield from (Link(group, kind, relation, strength) for group in members_by_value.values() if len(group) > 1)


def link_by_scene(files: Files, greys: np.ndarray, indices: np.ndarray, cosines: np.ndarray) -> list[Link]:
    """Link neighbors with similar embeddings and layouts. `greys` are the images' square signatures."""
    is_similar = cosines > MIN_SCENE_COSINE
    rows, others, strengths = np.nonzero(is_similar)[0], indices[is_similar], cosines[is_similar]
    pairs: dict[tuple[int, int], float] = {}
    for block in split_into_blocks(np.arange(len(rows)), greys[0].size):
        correlations = (_compute_layouts(greys[rows[block]]) * _compute_layouts(greys[others[block]])).sum(axis=1)
        matches = block[correlations > MIN_LAYOUT_CORRELATION]
        edges = zip(rows[matches].tolist(), others[matches].tolist(), strengths[matches].tolist(), strict=True)
        pairs |= {(min(row, other), max(row, other)): cosine for row, other, cosine in edges}
    links = [
        Link([*files[row], *files[other]], "near_duplicate", "nearly the same as", min(cosine, 0.99))
        for (row, other), cosine in pairs.items()
    ]

    # Drop components above MAX_SCENE_FRACTION of their classes: these are similar objects, such as forms.
    roots, components = find_component_roots(links), defaultdict(list)
    for representative, *_ in files:
        if representative.digest in roots:
            components[roots[representative.digest]].append(representative.stratum)
    sizes = Counter(representative.stratum for representative, *_ in files)
    small_components = {
        root
        for root, strata in components.items()
        if len(strata) <= max(SMALL_GROUP_SIZE, MAX_SCENE_FRACTION * sum(sizes[name] for name in set(strata)))
    }
    return [link for link in links if roots[link.examples[0].digest] in small_components]


def _compute_layouts(greys: np.ndarray) -> np.ndarray:
    count, side, _ = greys.shape
    layouts = greys.reshape(count, side // 2, 2, side // 2, 2).mean(axis=(2, 4), dtype=np.float32).reshape(count, -1)
    return normalize_rows(layouts - layouts.mean(axis=1, keepdims=True))


def find_component_roots(links: Sequence[Link]) -> dict[str, str]:
    """Map each linked digest to the smallest digest in its connected component."""
    return find_components([example.digest for example in link.examples] for link in links)


def find_duplicates(links: Sequence[Link]) -> Iterator[Finding]:
    """Yield one match for each image and kind, preferring a different label and then the strongest link."""
    best: dict[tuple[Example, str], tuple[float, Example, str]] = {}
    for link in links:
        others = _select_representatives(link.examples)
        for example in link.examples:
            for other in others:
                if other is example or (link.kind != "duplicate" and other.digest == example.digest):
                    continue
                priority = link.strength + (link.kind is not None and other.label != example.label)
                for kind in filter(None, (link.kind, "leak" if other.split != example.split else None)):
                    if (example, kind) not in best or priority > best[example, kind][0]:
                        best[example, kind] = priority, other, link.relation
    for (example, kind), (priority, other, relation) in best.items():
        detail = f"{example.label}, {example.split}; {relation} {other.path} ({other.label}, {other.split})"
        yield Finding(example.path, kind, detail, priority, (example, other))


def _select_representatives(examples: Sequence[Example]) -> Sequence[Example]:
    """Select a subset with up to two distinct values of each of path, digest, label and split."""
    if len(examples) <= SMALL_GROUP_SIZE:
        return examples
    fields = "path", "digest", "label", "split"
    by_value = ({getattr(example, field): example for example in examples} for field in fields)
    return [example for distinct in by_value for example in islice(distinct.values(), 2)]


def find_outliers(files: Files, cosines: np.ndarray) -> Iterator[Finding]:
    if cosines.shape[1] < NEIGHBOR_COUNT:
        return
    mean_cosines = cosines.mean(axis=1)
    median_cosine = np.median(mean_cosines)
    deviations = (median_cosine - mean_cosines) / max(1.4826 * np.median(abs(mean_cosines - median_cosine)), 1e-6)
    for index in np.flatnonzero(deviations > MIN_OUTLIER_DEVIATIONS).tolist():
        for example in files[index]:
            detail = f"{example.label}; {mean_cosines[index]:.0%} similar to its neighbors (median {median_cosine:.0%})"
            yield Finding(example.path, "outlier", detail, float(deviations[index]), (example,))
