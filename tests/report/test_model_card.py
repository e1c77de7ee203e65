"""A run's model_card.md, as a Markdown parser reads it."""

import html
import json
import re
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

import kerasrecipes
from kerasrecipes.data.loader import open_dataset
from kerasrecipes.models.backbones.catalog import BUILT_IN
from kerasrecipes.reports.licenses import LICENSES_BY_REPOSITORY
from kerasrecipes.reports.model_card import escape_markdown, write_model_card
from kerasrecipes.system.csv_io import read_csv

MARKDOWN = MarkdownIt().enable(["table", "strikethrough"])


def test_card_matches_the_runs_files(small_run):
    page = MARKDOWN.render((small_run.folder / "model_card.md").read_text(encoding="utf-8"))
    rows = [re.findall(r"<td>(.*)</td>", row) for row in page.split("<tr>")]
    cells = {row[0]: row[1:] for row in rows if row}
    for split, count in Counter(row["split"] for row in read_csv(small_run.folder / "splits.csv")).items():
        assert cells[split][0] == str(count)
    test = json.loads((small_run.folder / "result.json").read_text())["test"]
    assert cells["accuracy"][0] == "{:.1%} ({:.1%} to {:.1%})".format(test["accuracy"], *test["interval"])
    assert "stretched to a height of 8 and a width of 8" in page
    assert "no pretrained weights" in page
    assert "&lt;img src=x" in page
    assert str(small_run.folder.parent) not in page


@pytest.mark.parametrize(("backbone", "expected"), [("vgg16", "BSD-3-Clause"), ("registered", "not recorded")])
def test_card_names_the_backbones_license(small_run, tmp_path, backbone, expected):
    kerasrecipes.register_backbone("registered", lambda shape: None)
    recipe = {"data": {"folder": small_run.folder.parent / "photos"}, "model": {"backbone": backbone}}
    recipe = kerasrecipes.load_recipe(recipe)
    write_model_card(tmp_path, recipe, open_dataset(recipe), small_run.result)
    assert f"Licence of the published weights: {expected}\n" in (tmp_path / "model_card.md").read_text(encoding="utf-8")


def test_every_built_in_backbone_has_a_license():
    assert {model.repository for model in BUILT_IN.values()} <= LICENSES_BY_REPOSITORY.keys()


@given(st.text("a1 _*`[]()<>!&;#|~\\:/\n"))
def test_escaped_text_renders_literally(text):
    rendered = MARKDOWN.renderInline(escape_markdown(f"a {text} a"))
    assert "<" not in rendered
    assert html.unescape(rendered) == f"a {text} a".replace("\n", " ")
