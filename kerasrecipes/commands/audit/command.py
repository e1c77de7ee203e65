"""The `audit` command."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from kerasrecipes.backends.defaults import use_keras_defaults
from kerasrecipes.commands.audit.corrected_table import COLUMNS, build_corrected_rows
from kerasrecipes.commands.audit.findings import (
    Finding,
    format_heading,
    group_distinct_findings,
    sort_findings,
    write_audit_page,
)
from kerasrecipes.commands.audit.labels import find_small_classes, find_wrong_labels
from kerasrecipes.commands.audit.marker import find_changes, hash_audit_inputs, write_marker
from kerasrecipes.commands.audit.nearest_neighbors import find_nearest_neighbors
from kerasrecipes.commands.audit.similarity import (
    find_component_roots,
    find_duplicates,
    find_outliers,
    link_by_metadata,
    link_by_scene,
)
from kerasrecipes.data.ambiguity import Option, format_options
from kerasrecipes.data.dataset import Dataset
from kerasrecipes.data.loader import detect_source, open_dataset
from kerasrecipes.data.signatures import Signatures
from kerasrecipes.data.sources.cells import find_missing_markers
from kerasrecipes.data.splits.groups import mark_copies
from kerasrecipes.recipe.loader import RecipeSource
from kerasrecipes.recipe.overrides import Overrides
from kerasrecipes.recipe.schema import ResolvedRecipe
from kerasrecipes.storage.cache import open_store
from kerasrecipes.storage.output_directory import lock_output_directory
from kerasrecipes.system.atomic_io import PathLike
from kerasrecipes.system.csv_io import save_if_dataframe, write_csv
from kerasrecipes.system.progress import log_info
from kerasrecipes.training.recipe_loader import load_recipe


@dataclass(frozen=True, repr=False)
class Audit:
    folder: Path
    findings: tuple[Finding, ...]
    table: Path | None = None  # corrected.csv; None if the images are not files
    table_settings: dict[str, object] = field(default_factory=dict, compare=False)  # the overrides to train on `table`

    def __repr__(self) -> str:
        lines = list(map(format_heading, group_distinct_findings(self.findings).values())) or ["Found nothing."]
        summary = "\n".join([*lines, f"See {self.folder / 'report.html'} and findings.csv beside it."])
        if self.table is None:
            return summary
        option = Option(
            "To train with copies kept in one split, after checking the rows marked as suspect", self.table_settings
        )
        return summary + format_options([option], ("kerasrecipes", "run", str(self.table)))


def audit(source: RecipeSource, overrides: Overrides = (), *, out: PathLike | None = None) -> Audit:
    """Look for duplicates, leaks, wrong labels and the like in a folder, a table or a recipe's data."""
    source = save_if_dataframe(source)
    data = detect_source(source) if isinstance(source, str | Path) else None
    recipe = load_recipe({"data": data} if data else source, overrides)
    name = Path(str(source)).resolve().stem if data else recipe.name
    dataset = open_dataset(recipe, allow_unreadable=True)
    inputs_hash = hash_audit_inputs(recipe, dataset)
    separator = recipe.data.label_separator if recipe.data.table else None
    diff_inputs = partial(find_changes, inputs_hash)
    with lock_output_directory(out, f"{name}-audit", diff_inputs) as directory, use_keras_defaults():
        findings, roots = _collect_findings(recipe, dataset)
        write_marker(directory, inputs_hash)
        # Existing tables describe the same data and may contain the user's edits, so they are not overwritten.
        if not (findings_path := directory / "findings.csv").exists():
            rows = ((finding.path, finding.kind, finding.detail, finding.other_path) for finding in findings)
            write_csv(findings_path, ("path", "kind", "detail", "other_path"), rows)
        table = directory / "corrected.csv" if recipe.data.folder or recipe.data.table else None
        if table and not table.exists():
            write_csv(table, COLUMNS, build_corrected_rows(dataset, roots, findings, separator))
        write_audit_page(directory / "report.html", name, findings, dataset, table)
    # The table reader parses a label such as NA as a missing value, unless data.relabel lists it.
    relabel = {label: label for label in sorted(find_missing_markers({example.label for example in dataset.examples}))}
    table_settings = {"data.label_separator": separator, "data.task": recipe.data.task, "data.relabel": relabel}
    return Audit(directory, tuple(findings), table, {key: value for key, value in table_settings.items() if value})


def _collect_findings(recipe: ResolvedRecipe, dataset: Dataset) -> tuple[list[Finding], dict[str, str]]:
    """Return the sorted findings, and the root of each linked digest's connected component."""
    from kerasrecipes.commands.audit.embeddings import compute_embeddings  # Keras is slow to import

    log_info(f"Auditing {len(dataset.examples):,} images.")
    signatures = Signatures(dataset.examples)
    examples, _ = mark_copies(dataset.examples, signatures)  # also where the recipe keeps them out of the splits
    by_digest = defaultdict(list)
    for example in examples:
        by_digest[example.digest].append(example)
    files = [by_digest[digest] for digest in signatures.digests]
    with open_store(keep=bool(recipe.training.cache)) as store:
        embeddings = compute_embeddings(recipe, dataset, [first for first, *_ in files], store)

    log_info("Looking for copies and outliers.")
    indices, cosines = find_nearest_neighbors(embeddings)
    links = [*link_by_metadata(examples), *link_by_scene(files, signatures.rows["grey"], indices, cosines)]
    roots = find_component_roots(links)
    grouped_examples = tuple(replace(example, split="train", group=roots.get(example.digest)) for example in examples)
    log_info("Checking the labels.")
    findings = [
        *(Finding(file.path, "unreadable", file.reason) for file in dataset.skipped),
        *find_duplicates(links),
        *find_wrong_labels(Dataset(dataset.classes, grouped_examples), embeddings, signatures.get_indices),
        *find_outliers(files, cosines),
        *find_small_classes(dataset),
    ]
    return sort_findings(findings), roots
