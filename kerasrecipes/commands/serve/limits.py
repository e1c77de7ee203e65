"""Bounds on the memory that uploads and their decoding take."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from kerasrecipes.images.decoder import ImageHeader

UPLOAD_TIMEOUT_SECONDS = 60
MAX_DECODE_BYTES = 2_000_000_000  # for all requests together
_JPEG_BYTES_PER_PIXEL = 8  # pixels are decoded at reduced scale, but a progressive file buffers all its coefficients
_BYTES_PER_VALUE = 30  # with the copies for scaling and compositing; a value is an 8-bit pixel or a deeper sample


def estimate_decode_bytes(header: ImageHeader) -> int:
    """Return the peak memory for decoding and resizing the image, rounded up."""
    if header.is_jpeg:
        return header.pixel_count * _JPEG_BYTES_PER_PIXEL
    return header.pixel_count * (header.band_count if header.is_deep else 1) * _BYTES_PER_VALUE


class DecodeLimiter:
    """A semaphore that counts bytes."""

    def __init__(self) -> None:
        self._available_bytes = MAX_DECODE_BYTES
        self._condition = asyncio.Condition()

    @asynccontextmanager
    async def reserve_memory(self, header: ImageHeader) -> AsyncIterator[None]:
        required_bytes = estimate_decode_bytes(header)
        if required_bytes > MAX_DECODE_BYTES:
            max_pixels = header.pixel_count * MAX_DECODE_BYTES // required_bytes
            raise HTTPException(
                413,
                f"The image has {header.pixel_count:,} pixels, more than the limit of {max_pixels:,} "
                "for its format, bands and bit depth.",
            )
        async with self._condition:
            await self._condition.wait_for(lambda: required_bytes <= self._available_bytes)
            self._available_bytes -= required_bytes
        try:
            yield
        finally:
            self._available_bytes += required_bytes
            async with self._condition:
                self._condition.notify_all()


class UploadBuffer:
    """Holds request bodies. It counts received bytes, so a stalled upload reserves nothing that others wait for."""

    def __init__(self, max_upload_bytes: int, capacity_bytes: int) -> None:
        self._max_upload_bytes, self._available_bytes = max_upload_bytes, capacity_bytes
        self._incomplete: dict[asyncio.Timeout, bytearray] = {}  # the least recently active is first

    def validate_size(self, byte_count: int) -> None:
        if byte_count > self._max_upload_bytes:
            raise HTTPException(413, f"The upload is larger than the limit of {self._max_upload_bytes / 1e6:g} MB.")

    @asynccontextmanager
    async def receive_body[Parsed](
        self, chunks: AsyncIterable[bytes], parse: Callable[[bytes], Awaitable[Parsed]]
    ) -> AsyncIterator[Parsed]:
        """Yield the result of `parse`, which counts as the size of the body that it replaces."""
        content = await self._read_chunks(chunks)
        self._available_bytes -= (byte_count := len(content))
        try:
            parsed = await parse(content)
            del content
            yield parsed
        finally:
            self._available_bytes += byte_count

    async def _read_chunks(self, chunks: AsyncIterable[bytes]) -> bytes:
        body, timeout = bytearray(), asyncio.timeout(UPLOAD_TIMEOUT_SECONDS)
        try:
            async with timeout:
                self._incomplete[timeout] = body
                async for chunk in chunks:
                    if self._incomplete.pop(timeout, None) is None:
                        raise TimeoutError  # it was evicted while this chunk was pending
                    self.validate_size(len(body) + len(chunk))
                    self._evict_uploads(len(chunk))
                    self._available_bytes -= len(chunk)
                    body += chunk
                    self._incomplete[timeout] = body
            if timeout not in self._incomplete:
                raise TimeoutError
            return bytes(body)
        except (TimeoutError, ClientDisconnect):
            if timeout not in self._incomplete:
                raise _make_overload_error() from None
            raise HTTPException(408, f"The upload did not finish within {UPLOAD_TIMEOUT_SECONDS} seconds.") from None
        finally:
            self._incomplete.pop(timeout, None)
            self._release_body(body)

    def _evict_uploads(self, required_bytes: int) -> None:
        """Abort the least recently active uploads until `required_bytes` are available."""
        while required_bytes > self._available_bytes:
            if not self._incomplete:
                raise _make_overload_error()
            timeout = next(iter(self._incomplete))
            self._release_body(self._incomplete.pop(timeout))
            if not timeout.expired():
                timeout.reschedule(0)

    def _release_body(self, body: bytearray) -> None:
        self._available_bytes += len(body)
        body.clear()


def _make_overload_error() -> HTTPException:
    return HTTPException(503, "The server's upload buffer is full. Send the image again.", {"Retry-After": "1"})
