"""The kinds of finding, in descending order of severity, and the audit's report.html."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kerasrecipes.data.dataset import Dataset, Example
from kerasrecipes.data.pixel_loader import load_pixels
from kerasrecipes.reports.html import THUMBNAIL_SIZE, encode_thumbnails, find_path_prefix, write_page
from kerasrecipes.storage.record import ImageFormat

# The heading and the advice for each kind.
KINDS = {
    "unreadable": ("Unreadable or unlabelled files", "Training skips them."),
    "leak": (
        "Leaks between splits",
        "A copy in another split inflates the accuracy. Remove one, or make new splits with both in one group.",
    ),
    "wrong_label": ("Likely wrong labels", "A classifier that never saw these images disagrees with their labels."),
    "duplicate": ("Identical files", "They count twice in training, and with two labels they contradict each other."),
    "near_duplicate": ("Near duplicates", "Resized or re-encoded copies, or shots of one scene."),
    "outlier": ("Outliers", "Unlike anything else in the data."),
    "imbalance": (
        "Small classes",
        "Add images, or set training.class_weights: balanced and monitor: balanced_accuracy.",
    ),
}
MAX_CARDS_PER_KIND = 36


@dataclass(frozen=True)
class Finding:
    path: str  # for an imbalance, the class name
    kind: str
    detail: str
    priority: float = field(default=0, repr=False)  # comparable only within a kind
    examples: tuple[Example, ...] = field(default=(), repr=False)  # the image and, for a pair, its match
    suggested_label: str = field(default="", repr=False)

    @property
    def other_path(self) -> str:
        """The second file of a pair."""
        return self.examples[1].path if len(self.examples) > 1 else ""


def sort_findings(findings: list[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: (list(KINDS).index(finding.kind), -finding.priority, finding.path))


def group_distinct_findings(findings: Sequence[Finding]) -> dict[str, list[Finding]]:
    """Group `findings` by kind. Each image of a pair has a `Finding`; only the first of the two is kept."""
    groups: dict[str, dict[frozenset[str], Finding]] = {}
    for finding in findings:
        groups.setdefault(finding.kind, {}).setdefault(frozenset({finding.path, finding.other_path}), finding)
    return {kind: list(group.values()) for kind, group in groups.items()}


def format_heading(findings: Sequence[Finding]) -> str:
    """Return the heading and the count of distinct `findings` of one kind, such as "Identical files: 2 pairs"."""
    unit = (" pair" if len(findings) == 1 else " pairs") if findings[0].other_path else ""
    return f"{KINDS[findings[0].kind][0]}: {len(findings):,}{unit}"


def write_audit_page(path: Path, name: str, findings: Sequence[Finding], dataset: Dataset, table: Path | None) -> None:
    path_prefix = find_path_prefix(dataset)
    sections = [
        {
            "heading": format_heading(group),
            "advice": KINDS[kind][1],
            "count": len(group),
            "cards": [_build_card(finding, path_prefix) for finding in group[:MAX_CARDS_PER_KIND]],
        }
        for kind, group in group_distinct_findings(findings).items()
    ]
    context = {"sections": sections, "image_count": len(dataset.examples), "table": table, "path_prefix": path_prefix}
    write_page(path, "audit.html", title=f"Audit of {name}", **context)


def _build_card(finding: Finding, path_prefix: str) -> dict[str, Any]:
    image_format = ImageFormat(image_size=(THUMBNAIL_SIZE, THUMBNAIL_SIZE), resize="pad")
    return {
        "path": finding.path.removeprefix(path_prefix),
        "detail": finding.detail.replace(finding.other_path, finding.other_path.removeprefix(path_prefix)),
        "thumbnails": encode_thumbnails(load_pixels(finding.examples, image_format)),
    }
