"""Self-contained HTML pages with embedded images and charts. User-provided strings are escaped."""

import base64
import io
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2
import numpy as np
from matplotlib import colormaps, colors, rc_context, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

from kerasrecipes.data.dataset import Dataset
from kerasrecipes.storage.metrics import format_metric, format_quantity, get_metric_name
from kerasrecipes.system.atomic_io import write_text

THUMBNAIL_SIZE = 144

_PALETTE = [colors.to_hex(colormaps["tab20"](index)) for index in (*range(0, 20, 2), *range(1, 20, 2))]
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("kerasrecipes.reports"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters |= {
    "percent": lambda fraction: "" if fraction is None else f"{fraction:.1%}",
    "metric": lambda value, name: "" if value is None else format_metric(name, value),
    "quantity": format_quantity,
    "number": "{:,}".format,
}


def write_page(path: Path, template: str, **context: object) -> None:
    write_text(path, _TEMPLATES.get_template(template).render(context))


def find_path_prefix(dataset: Dataset) -> str:
    """Return the deepest directory that contains every file of `dataset`, with a trailing separator, or "".

    Captions omit this prefix and nothing else, so each caption identifies one file.
    """
    paths = [file.path for files in (dataset.examples, dataset.skipped) for file in files]
    first, last = min(paths), max(paths)  # a prefix of both is a prefix of every path
    ends = (index + 1 for index, character in enumerate(first) if character in ("/", os.sep))
    return first[: max((end for end in ends if last.startswith(first[:end])), default=0)]


def _encode_data_url(subtype: str, content: io.BytesIO) -> str:
    return f"data:image/{subtype};base64,{base64.b64encode(content.getvalue()).decode()}"


def encode_thumbnails(images: Sequence[np.ndarray] | np.ndarray) -> list[str]:
    urls = []
    for pixels in images:
        image, content = Image.fromarray(pixels), io.BytesIO()
        image.thumbnail((THUMBNAIL_SIZE, THUMBNAIL_SIZE))
        image.save(content, "JPEG", quality=82)
        urls.append(_encode_data_url("jpeg", content))
    return urls


def create_axes() -> Axes:
    axes = Figure(figsize=(5.2, 3.4), layout="constrained").subplots()
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.2)
    return axes


def encode_chart(axes: Axes) -> str:
    figure, content = axes.figure, io.BytesIO()
    assert isinstance(figure, Figure)
    # The browser renders the text, as it has fonts for every script.
    with rc_context({"svg.fonttype": "none"}), warnings.catch_warnings(action="ignore", category=UserWarning):
        figure.savefig(content, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return _encode_data_url("svg+xml", content)


@dataclass(frozen=True)
class Curve:
    color: str
    history: Sequence[Mapping[str, str]]  # the rows of history.csv


def get_color(index: int) -> str:
    return _PALETTE[index % len(_PALETTE)]


def plot_curves(curves: Sequence[Curve], metric: str, *, label_phases: bool = False) -> str:
    """Return a data URL of `metric` by epoch: validation solid, training dashed, a marker where a phase starts."""
    axes = create_axes()
    for curve in curves:
        rows, epochs = curve.history, range(1, len(curve.history) + 1)
        starts = [index for index, row in enumerate(rows) if row["epoch"] == "1" and (index or len(rows) == 1)]
        for column, style in ((metric, {"linestyle": "--", "alpha": 0.45}), (f"val_{metric}", {"marker": "o"})):
            values = [float(row.get(column) or "nan") for row in rows]
            axes.plot(epochs, values, color=curve.color, markevery=starts, **style)
        for index, row in enumerate(rows) if label_phases else ():
            if row["epoch"] == "1":
                axes.axvline(index + 0.5, color="grey", linewidth=0.8)
                label = " " + "".join(filter(str.isprintable, row["phase"]))[:24]
                axes.text(index + 0.5, 1.02, label, transform=axes.get_xaxis_transform(), parse_math=False)
    axes.set(xlabel="epoch", ylabel=get_metric_name(metric))
    axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    if is_percentage(metric):
        axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    return encode_chart(axes)


def is_percentage(metric: str) -> bool:
    return format_metric(metric, 0).endswith("%")
