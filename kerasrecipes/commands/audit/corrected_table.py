"""The data as a table that `run` reads, with copies joined into groups and suspects marked."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from kerasrecipes.commands.audit.findings import Finding
from kerasrecipes.data.dataset import Dataset

COLUMNS = ("path", "label", "split", "group", "suspect", "suggested_label")


def build_corrected_rows(
    dataset: Dataset, roots: Mapping[str, str], findings: Sequence[Finding], separator: str | None
) -> Iterator[tuple[str, ...]]:
    """`roots` maps each linked digest to its connected component. No label is changed."""
    group_names: dict[str, str] = {}
    for example in dataset.examples:
        if example.group is not None:
            root = roots.get(example.digest, example.digest)
            group_names[root] = min(group_names.get(root, example.group), example.group)
    suspicions, suggestions = defaultdict(set), {}
    for finding in findings:
        if finding.kind in ("wrong_label", "outlier"):
            suspicions[finding.path].add(finding.kind)
        elif finding.kind in ("duplicate", "near_duplicate") and finding.examples[0].label != finding.examples[1].label:
            suspicions[finding.path].add("conflicting_labels")
        if finding.suggested_label:
            suggestions[finding.path] = finding.suggested_label
    for example in sorted(dataset.examples, key=lambda example: example.path):
        root = roots.get(example.digest, example.digest)
        yield (
            example.path,
            example.label or separator or "",  # an empty cell would mean unlabelled, and not "none of the classes"
            example.split if example.split in dataset.given_splits else "train",  # `run` splits these again, by group
            group_names.get(root, f"copies-{root[:12]}" if example.digest in roots else ""),
            " ".join(sorted(suspicions.get(example.path, ()))),
            suggestions.get(example.path, ""),
        )
