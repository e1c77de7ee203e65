"""Extract candidate subject identifiers from table columns, directory names and file names."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from pathlib import PurePath

from kerasrecipes.data.dataset import Example, MetadataColumn
from kerasrecipes.data.file_scanner import find_common_prefix
from kerasrecipes.data.names import find_split_in_name, normalize_unicode, split_words
from kerasrecipes.data.sources.cells import MISSING_IDENTIFIERS, find_missing_markers
from kerasrecipes.data.splits.components import find_components
from kerasrecipes.data.splits.file_stems import strip_augmentation

_INDIVIDUALS = (
    "patient", "pid", "subject", "subj", "person", "participant", "individual", "donor", "driver", "writer", "signer",
    "speaker", "mrn",
)  # fmt: skip
_SUBJECTS = (
    *_INDIVIDUALS, "case", "lesion", "study", "exam", "specimen", "slide", "wsi", "session", "video", "clip",
    "recording",
)  # fmt: skip
# Without an "id" suffix, these nouns name a category as often as an instance.
_GENERIC_SUBJECTS = (
    "user", "animal", "plant", "tree", "product", "item", "object", "group", "scene", "scan", "series", "sequence",
    "seq", "track", "observation",
)  # fmt: skip
_ID_SUFFIX = r"(?:ids?|u?uid|instance ?uid|no|nr|num|number|code|key|identifier)"
_SUBJECT_COLUMN = re.compile(
    rf"(?:.+ (?=\S+ ))?(?:({'|'.join(_SUBJECTS)}) ?(?:{_ID_SUFFIX}|name)?"
    rf"|({'|'.join(_GENERIC_SUBJECTS)}) ?(?:u{{0,2}}id|instance ?uid))|id ({'|'.join(_SUBJECTS)})"
)
_ID_COLUMN = re.compile(rf"(?:.* )?(?:ids?|u?uid|identifier)|id .+|(?:{'|'.join(_GENERIC_SUBJECTS)}) {_ID_SUFFIX}")
_SERIAL_CODE = re.compile(r"[a-z]+[-_ ]?\d+")
# Columns that describe an image or its annotation, whatever their values.
_ATTRIBUTE_COLUMN = re.compile(
    r"\b(labels?|(sub|super)?(class|category|type)|target|species|genus|breed|variety|diagnosis|dx|icd|grade|stage|"
    r"age|sex|gender|width|height|size|weight|count|score|confidence|[xy] ?(min|max)?|k?fold|licen[cs]e|annotator|"
    r"labell?er|rater|reviewer|notes?|comments?|caption|description|frame|slice|view)\b"
)
_SUBJECT_TOKEN = re.compile(
    rf"(?<![a-z])({'|'.join(_SUBJECTS)}|sub(?=-))[-_ ]?(?:{_ID_SUFFIX}[-_ ]?)?"
    r"(?:(?<=[-_ ])[a-z]{1,3}(?=\d)|(?<=[-_ ])(?=[\da-f]{6})[a-f]*)?\d+(?:[\da-f]{5,}(?![a-z]))?"
)
_NUMBERED_TOKEN_END = re.compile(r"\d[a-z]*(?=[-_. ]+[^-_. ])|\d(?=[a-z]\d?$)")
_SHARD = re.compile(r"(batch|part|shard|chunk|fold|split|page|images?|imgs?|data|set|v)[-_ ]?\d+")
_DATE = re.compile(r"(?<!\d)(19|20)\d\d[-_]?[01]\d[-_]?[0-3]\d(?!\d)")
_HASH = re.compile(r"[\da-f]{16,}")
_DIGIT = re.compile(r"\d")
_MAX_FILE_NAME_FIELDS = 3


class Evidence(IntEnum):
    """How strongly an identifier's name or form indicates that its values are subjects."""

    VALUES = 0  # no indication: only the distribution of its values can tell
    SERIAL = 1  # a column such as `cow_id`, or numbered directories or file name prefixes
    SUBJECT = 2  # a subject noun, such as `video` or `animal_id`
    INDIVIDUAL = 3  # a noun for a person, such as `patient`
    EXPLICIT = 4  # the `group` column, or listed in `data.columns.group`


@dataclass(frozen=True, eq=False)
class Identifier:
    name: str  # a column's name, or such as "path:patient", "directory:2" or "filename:1"
    source: str  # "column", "directory" or "filename"
    evidence: Evidence
    values: list[str | None]  # one for each example; None where it is missing

    @cached_property
    def counts(self) -> Counter[str]:
        return Counter(filter(None, self.values))

    @property
    def is_numbered(self) -> bool:
        """Return whether most of the distinct values contain a digit."""
        return 2 * sum(bool(_DIGIT.search(value)) for value in self.counts) > len(self.counts)


def classify_column_name(name: str) -> Evidence | None:
    """Return the evidence in a column's `name`, or None if it names an attribute such as `width`."""
    plain_name = " ".join(split_words(name))
    if match := _SUBJECT_COLUMN.fullmatch(plain_name):
        return _classify_noun(match[match.lastindex or 0])
    if _ATTRIBUTE_COLUMN.search(plain_name):
        return None
    return Evidence.SERIAL if _ID_COLUMN.fullmatch(plain_name) else Evidence.VALUES


def extract_column_identifiers(examples: Sequence[Example], columns: Iterable[MetadataColumn]) -> Iterator[Identifier]:
    for column in columns:
        evidence = Evidence.EXPLICIT if column.is_explicit else classify_column_name(column.name)
        if evidence is None:
            continue
        distinct_cells = set(column.cells)
        missing = find_missing_markers(distinct_cells) | {""}
        texts = {cell: normalize_unicode(cell).casefold() for cell in distinct_cells - missing}
        if not column.is_explicit:
            spellings = _unify_spellings(set(texts.values()) - MISSING_IDENTIFIERS)
            texts = {cell: spellings[text] for cell, text in texts.items() if text in spellings}
        if evidence == Evidence.VALUES and all(map(_SERIAL_CODE.fullmatch, texts.values())):
            evidence = Evidence.SERIAL
        values_by_path = defaultdict(list)
        for path, cell in zip(column.paths, column.cells, strict=True):
            if cell in texts:
                values_by_path[path].append(texts[cell])
        # A file that is listed under several subjects joins them.
        roots = find_components(values for values in values_by_path.values() if len(values) > 1)
        by_path = {path: roots.get(values[0], values[0]) for path, values in values_by_path.items()}
        yield Identifier(column.name, "column", evidence, [by_path.get(example.path) for example in examples])


def extract_path_identifiers(examples: Sequence[Example]) -> Iterator[Identifier]:
    """Yield the identifiers in the part of the paths that is below their common directory."""
    pairs = [os.path.split(example.path) for example in examples]
    parts = {parent: PurePath(os.path.normpath(normalize_unicode(parent).casefold())).parts for parent in dict(pairs)}
    root_depth = len(find_common_prefix(parts.values()))
    directories = [parts[parent][root_depth:] for parent, _ in pairs]
    names = [strip_augmentation(normalize_unicode(name.rpartition(".")[0] or name).casefold()) for _, name in pairs]
    yield from _extract_subject_tokens(examples, directories, names)
    yield from _extract_directory_levels(examples, directories, names)
    yield from _extract_file_name_fields(names)


def _extract_subject_tokens(
    examples: Sequence[Example], directories: list[tuple[str, ...]], names: list[str]
) -> Iterator[Identifier]:
    """Yield one identifier for each noun in tokens such as `patient_07`, at any depth of the paths."""
    directory_tokens = {parts: list(_SUBJECT_TOKEN.finditer("/".join(parts))) for parts in set(directories)}
    directory_nouns = {match[1] for matches in directory_tokens.values() for match in matches}
    tokens: dict[str, dict[int, str]] = defaultdict(dict)
    for index, (example, parts, name) in enumerate(zip(examples, directories, names, strict=True)):
        # `clip_4.jpg`, or `person_4.jpg` in the class "person", is a file's serial number.
        in_name = [
            match
            for match in _SUBJECT_TOKEN.finditer(name)
            if (match.end() < len(name) or match[0] != name or match[1] in _INDIVIDUALS)
            and match[1] not in split_words(example.label)
        ]
        for match in (*directory_tokens[parts], *in_name):
            tokens[match[1]].setdefault(index, match[0])
    for noun, by_index in tokens.items():
        spellings = _unify_spellings(set(by_index.values()))
        values = [spellings.get(by_index.get(index, "")) for index in range(len(examples))]
        source = "directory" if noun in directory_nouns else "filename"
        yield Identifier(f"path:{noun}", source, _classify_noun(noun), values)


def _extract_directory_levels(
    examples: Sequence[Example], directories: list[tuple[str, ...]], file_names: list[str]
) -> Iterator[Identifier]:
    """Yield each level from the top and, if the depth varies, each file's own directory (`directory:-1`)."""
    depths = set(map(len, directories))
    levels = range(1, max(depths, default=0) + 1)
    labels = {example.label.casefold() for example in examples}
    for level in (*levels, *[-1] * (len(depths) > 1)):
        values = [parts[level - (level > 0)] if len(parts) >= abs(level) else "" for parts in directories]
        if all(_HASH.fullmatch(name) and value in name[:6] for value, name in zip(values, file_names, strict=True)):
            continue  # content-addressed storage, as in `3f/a2/3fa2….jpg`
        names = {name for name in set(values) if name and not (find_split_in_name(name)[0] and not _DIGIT.search(name))}
        names -= {name for name in names if _SUBJECT_TOKEN.search(name) or (name in labels and not name.isdigit())}
        numbered = set(filter(_DIGIT.search, names))
        names = numbered if 2 * len(numbered) > len(names) else names
        retained = [value if value in names else None for value in values]
        yield Identifier(f"directory:{level}", "directory", _classify_values(names), retained)


def _extract_file_name_fields(names: list[str]) -> Iterator[Identifier]:
    """Yield the prefixes that end with a numbered field, the text before the first digit, and single fields."""
    prefix_ends = [[match.end() for match in _NUMBERED_TOKEN_END.finditer(name)] for name in names]
    for index in range(min(_MAX_FILE_NAME_FIELDS, max(map(len, prefix_ends), default=0))):
        values = [
            name[: ends[index]] if index < len(ends) else None for name, ends in zip(names, prefix_ends, strict=True)
        ]
        yield Identifier(f"filename:prefix{index + 1}", "filename", _classify_values(set(filter(None, values))), values)
    texts = [match[1] if (match := re.match(r"(\D+?)[-_. (]*\d+\)?$", name)) else None for name in names]
    yield Identifier("filename:text", "filename", Evidence.VALUES, texts)
    fields = [re.split(r"[-_. ]+", name) for name in names]
    for index in range(1, min(_MAX_FILE_NAME_FIELDS + 1, max(map(len, fields), default=0))):
        values = [row[index] if index < len(row) and _DIGIT.search(row[index]) else None for row in fields]
        yield Identifier(f"filename:field{index + 1}", "filename", Evidence.VALUES, values)


def _classify_noun(noun: str) -> Evidence:
    return Evidence.INDIVIDUAL if noun in (*_INDIVIDUALS, "sub") else Evidence.SUBJECT


def _classify_values(values: set[str]) -> Evidence:
    """Return SERIAL if most `values` are numbered, unless they are dates or storage shards."""
    serial = [value for value in filter(_DIGIT.search, values) if not (_SHARD.fullmatch(value) or _DATE.search(value))]
    return Evidence.SERIAL if 2 * len(serial) > len(values) else Evidence.VALUES


def _unify_spellings(values: set[str]) -> dict[str, str]:
    """Map each value to the first of its equivalent spellings, such as `p007` and `p_7`, or `7` and `7.0`."""
    first_spellings: dict[str, str] = {}
    return {
        value: first_spellings.setdefault(re.sub(r"(?<![\d.])0+(?=\d)|\.0$|(?<=[a-z])[-_ ](?=\d)", "", value), value)
        for value in sorted(values)
    }
