"""table.md, table.csv and report.html."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import mean, stdev
from typing import Any

from tabulate import tabulate

from kerasrecipes.commands.benchmark.comparison import (
    Row,
    format_verdict,
    get_ranking_metric,
    group_comparable_rows,
    rank_rows,
)
from kerasrecipes.reports.html import Curve, get_color, is_percentage, plot_curves, write_page
from kerasrecipes.storage.metrics import format_metric, format_quantity, get_metric_name
from kerasrecipes.storage.record import MODEL_FILE, Result
from kerasrecipes.system.atomic_io import write_text
from kerasrecipes.system.csv_io import read_csv, write_csv
from kerasrecipes.tasks import restore_task

SPLITS = "validation", "test"
COST_HEADER = "model MB", "latency ms", "seeds", "trainable parameters", "epochs", "kept phase", "seconds", "cache"
CSV_HEADER = (
    "run", "data", "status", "winner", "seeds", "validation_accuracy", "validation_spread", "test_accuracy",
    "test_spread", "trainable_parameters", "epochs", "kept_phase", "seconds", "later_seconds", "cache", "note",
    "machine", "validation_mean_absolute_error", "test_mean_absolute_error", "rank", "ranking_metric",
    "validation_score", "test_score", "validation_macro_f1", "test_macro_f1", "model_bytes", "latency_ms",
)  # fmt: skip
LEGEND = (
    "Rows are sorted by the first metric, best first. Each metric is the mean over seeds, ± their standard deviation. "
    "Model is the size of model.keras. Latency is the median time to predict one decoded image, on the machine that "
    "wrote this table. Trainable parameters are the most that any phase trains. Seconds and cache are the first "
    "seed's, from opening the data to the saved model; in brackets is the mean time of the other seeds."
)

Record = dict[str, Any]  # a row of table.csv


@dataclass(frozen=True)
class Section:
    """The table of one group of comparable cells."""

    title: str
    header: list[str]
    rows: list[list[str]]  # in rank order, then the cells without a rank
    has_winner: bool  # if so, it is the first row
    verdict: str
    notes: list[str]
    charts: dict[str, str]
    records: list[Record]


def write_outputs(output_directory: Path, title: str, rows: Sequence[Row], latencies: Mapping[str, float]) -> str:
    """Write the three files and return the Markdown. `latencies` has seconds by cell name."""
    sections = [_build_section(group, latencies) for group in group_comparable_rows(rows)]
    footer = [LEGEND, *dict.fromkeys(_describe_machine(run.result) for row in rows for run in row.runs)]
    markdown = "\n\n".join([*(block for section in sections for block in _render_markdown(section)), *footer]) + "\n"
    write_text(output_directory / "table.md", markdown)

    records = {record["run"]: record for section in sections for record in section.records}
    csv_rows = ([records[row.cell.name].get(name) for name in CSV_HEADER] for row in rows)
    write_csv(output_directory / "table.csv", CSV_HEADER, csv_rows)

    context = {"title": title, "sections": sections, "footer": footer, "get_color": get_color}
    write_page(output_directory / "report.html", "benchmark.html", **context)
    return markdown


def _build_section(group: Sequence[Row], latencies: Mapping[str, float]) -> Section:
    ranked_rows = rank_rows(group)
    ranks = {row.cell.name: rank for rank, row in enumerate(ranked_rows, 1)}
    rows = [*ranked_rows, *(row for row in group if row.cell.name not in ranks)]
    ranking_metric, has_winner = get_ranking_metric(ranked_rows or rows), len(ranked_rows) > 1
    metrics = list(dict.fromkeys((ranking_metric, rows[0].task_metric)))
    columns: list[tuple[str, str]] = [(split, metric) for metric in metrics for split in SPLITS]
    for split in reversed(SPLITS):  # the test split's macro F1, or else validation's; a regression has neither
        if any(_get_values(row, split, "macro_f1") for row in rows):
            columns += [(split, "macro_f1")] * ("macro_f1" not in metrics)
            break
    records = [
        _build_record(row, ranking_metric, latencies.get(row.cell.name))
        | {"rank": ranks.get(row.cell.name), "winner": has_winner and row is rows[0]}
        for row in rows
    ]
    curves = [
        Curve(get_color(index), read_csv(row.runs[0].folder / "history.csv"))
        for index, row in enumerate(rows)
        if row.runs
    ]
    return Section(
        title=_format_title(rows),
        header=["run", *(_format_column_name(*column) for column in columns), *COST_HEADER],
        rows=[_format_row(row, record, columns) for row, record in zip(rows, records, strict=True)],
        has_winner=has_winner,
        verdict=format_verdict(ranked_rows) if has_winner else "",
        notes=list(_format_notes(group)),
        charts={metric: plot_curves(curves, metric) for metric in dict.fromkeys((*metrics, "loss"))} if curves else {},
        records=records,
    )


def _get_values(row: Row, split: str, metric: str) -> list[float]:
    """Return `metric` on `split` for each seed, or an empty list if any seed lacks it."""
    values = [getattr(getattr(run.result, split), metric, None) for run in row.runs]
    defined = [value for value in values if value is not None]
    return defined if len(defined) == len(values) else []


def _build_record(row: Row, ranking_metric: str, latency: float | None) -> Record:
    record: Record = {
        "run": row.cell.name,
        "data": row.data_name,
        "status": row.status,
        "seeds": len(row.cell.seeds),
        "note": " ".join(filter(None, (row.cell.note, row.failure))),
        "ranking_metric": ranking_metric,
    }
    if row.status != "done":
        return record
    first, *later = results = [run.result for run in row.runs]
    for split in SPLITS:
        for suffix, metric in ((row.task_metric, row.task_metric), ("score", ranking_metric), ("macro_f1", "macro_f1")):
            if values := _get_values(row, split, metric):
                record[f"{split}_{suffix}"] = mean(values)
        if len(values := _get_values(row, split, row.task_metric)) > 1:
            record[f"{split}_spread"] = stdev(values)
    # With folds, a phase that improved too few of them is skipped, so the phases can differ between seeds.
    epochs = [{phase.name: phase.epochs for phase in result.phases} for result in results]
    names = [name for name in row.cell.recipe.phases if any(name in counts for counts in epochs)]
    return record | {
        "trainable_parameters": max(phase.trainable_parameters for phase in first.phases),
        "epochs": " + ".join(f"{mean(counts.get(name, 0) for counts in epochs):.0f}" for name in names),
        "kept_phase": ", ".join(dict.fromkeys(result.kept_phase for result in results)),
        "seconds": first.seconds,
        "later_seconds": mean(result.seconds for result in later) if later else None,
        "cache": _get_cache_state(first),
        "machine": _describe_machine(first),
        "model_bytes": (row.runs[0].folder / MODEL_FILE).stat().st_size,
        "latency_ms": None if latency is None else latency * 1000,
    }


def _format_column_name(split: str, metric: str) -> str:
    return f"{split} {get_metric_name(metric)}" + " %" * is_percentage(metric)


def _format_row(row: Row, record: Record, columns: Sequence[tuple[str, str]]) -> list[str]:
    if row.status != "done":
        return [row.cell.name, *[row.status] * len(columns), *[""] * len(COST_HEADER)]
    return [
        row.cell.name,
        *(_format_values(metric, _get_values(row, split, metric)) for split, metric in columns),
        format_quantity(record["model_bytes"] / 1e6),
        "" if record["latency_ms"] is None else format_quantity(record["latency_ms"]),
        str(record["seeds"]),
        f"{record['trainable_parameters']:,}",
        record["epochs"],
        record["kept_phase"],
        f"{record['seconds']:.0f}" + (f" ({record['later_seconds']:.0f})" if record["later_seconds"] else ""),
        record["cache"],
    ]


def _format_values(metric: str, values: Sequence[float]) -> str:
    """Format the mean of `values` and, for several, their standard deviation."""
    statistics = [mean(values), stdev(values)] if len(values) > 1 else values
    return " ± ".join(format_metric(metric, value).removesuffix("%") for value in statistics)


def _get_cache_state(result: Result) -> str:
    if not result.features_computed:
        return "warm" if any(phase.cut for phase in result.phases) else "unused"
    return "partly warm" if result.features_reused else "cold"


def _format_title(group: Sequence[Row]) -> str:
    result = next((row.runs[0].result for row in group if row.runs), None)
    if result is None:
        return group[0].data_name
    outputs = restore_task(result).output_description.lower()
    validation_count = result.validation.count if result.validation else 0
    return f"{group[0].data_name}: {outputs}, {validation_count:,} validation images"


def _format_notes(group: Sequence[Row]) -> Iterator[str]:
    """Yield each distinct note once, prefixed with the names of its cells."""
    names_by_note: dict[str, list[str]] = {}
    for row in group:
        for note in filter(None, (row.cell.note, row.failure and f"Failed. {row.failure}")):
            names_by_note.setdefault(note, []).append(row.cell.name)
    for note, names in names_by_note.items():
        stems = {name.split(", ")[0] for name in names}
        other_stems = {row.cell.name.split(", ")[0] for row in group if row.cell.name not in names}
        yield f"{'; '.join(names if stems & other_stems or len(names) == 1 else sorted(stems))}: {note}"


def _describe_machine(result: Result) -> str:
    hardware = result.hardware
    versions = ", ".join(f"{name} {version}" for name, version in result.versions.items())
    devices = [device for device in hardware["devices"] if not device.startswith("cpu")]
    processors = ", ".join([hardware["processor"], *devices])
    return f"{processors}, {hardware['cores']} cores, {hardware['system']}; {versions}."


def _render_markdown(section: Section) -> Iterator[str]:
    yield f"### {_escape_markdown(section.title)}"
    rows = [list(map(_escape_markdown, row)) for row in section.rows]
    if section.has_winner:
        rows[0][0] = f"**{rows[0][0]}** (winner)"
    yield tabulate(rows, section.header, tablefmt="github", disable_numparse=True)
    if section.verdict:
        yield _escape_markdown(section.verdict)
    if section.notes:
        yield "\n".join(f"- {_escape_markdown(note)}" for note in section.notes)


def _escape_markdown(text: str) -> str:
    """Return Markdown that renders as `text` on one line. An underscore inside a word needs no escape."""
    return re.sub(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))
