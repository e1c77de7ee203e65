"""Split a request body, raw or multipart/form-data, into its files and fields. Nothing is written to disk."""

import asyncio
from collections.abc import AsyncGenerator
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser

MAX_FORM_FILES, MAX_FORM_FIELDS = 100, 16
_PARSE_CHUNK_BYTES = 2**16


@dataclass(frozen=True)
class Upload:
    files: list[tuple[str, bytes]]  # each file's name, which may be empty, and its content
    fields: dict[str, str]


class _InMemoryParser(MultiPartParser):
    spool_max_size = 0  # never rolls over to a temporary file
    is_complete = False

    def on_end(self) -> None:
        self.is_complete = True


async def parse_upload(headers: Headers, body: bytes) -> Upload:
    if not headers.get("content-type", "").lower().startswith("multipart/"):
        return Upload([("", body)], {})
    parser = _InMemoryParser(headers, _iterate_chunks(body), max_files=MAX_FORM_FILES, max_fields=MAX_FORM_FIELDS)
    try:
        form = await parser.parse()
    except MultiPartException as error:
        raise HTTPException(400, f"The form cannot be read. {error.message}") from None
    try:
        if not parser.is_complete:
            raise HTTPException(400, "The form is truncated: it has no closing boundary.")
        items = form.multi_items()
        files = [(part.filename or "", await part.read()) for _, part in items if not isinstance(part, str)]
    finally:
        await form.close()
    if not files:
        raise HTTPException(400, "Expected a form with a file, as in `curl -F file=@photo.jpg`, but it has none.")
    return Upload(files, {name: value for name, value in items if isinstance(value, str)})


async def _iterate_chunks(body: bytes) -> AsyncGenerator[bytes, None]:
    for start in range(0, len(body), _PARSE_CHUNK_BYTES):
        yield body[start : start + _PARSE_CHUNK_BYTES]
        await asyncio.sleep(0)  # parsing runs in the event loop, which other requests share
