"""Connected components of examples that share a subject, an original image or their file content."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from kerasrecipes.data.dataset import Example

ORIGINAL_PREFIX = "picture "  # of `Example.original_id`; stored in splits.csv and hashed in the fingerprint


def find_components(groups: Iterable[Sequence[str]]) -> dict[str, str]:
    """Map each key in `groups` to the smallest key of its connected component."""
    from scipy.cluster.hierarchy import DisjointSet  # slow to import for commands that do not load Keras

    components = DisjointSet()
    for group in groups:
        for key in group:
            components.add(key)
            components.merge(group[0], key)
    return {key: root for subset in components.subsets() for root in [min(subset)] for key in subset}


def compute_group_ids(examples: Sequence[Example]) -> list[str]:
    """Return the ID of each example's connected component over subjects, copies and identical files.

    The ID is the component's smallest `Example.group`, else its smallest `Example.original_id`, else its digest.
    """
    # The one-character prefixes keep the three kinds of key apart and sort them in that order of preference.
    roots = find_components(
        [prefix + key for prefix, key in zip("012", keys, strict=True) if key]
        for example in examples
        if any((keys := (example.group, example.original_id, example.digest))[:2])
    )
    return [roots.get(key := f"2{example.digest}", key)[1:] for example in examples]


def list_groups(examples: Sequence[Example]) -> list[list[Example]]:
    """Return the examples of each connected component, in the order of their first examples."""
    members = defaultdict(list)
    for example, group_id in zip(examples, compute_group_ids(examples), strict=True):
        members[group_id].append(example)
    return list(members.values())
