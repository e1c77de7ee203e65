"""The routes: POST /predict, GET /health and the page at /."""

import asyncio
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatch
from functools import partial
from importlib import resources
from typing import Any

from pydantic import BaseModel, PositiveInt, ValidationError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from kerasrecipes.commands.serve.batcher import Batcher, PredictionRequest
from kerasrecipes.commands.serve.limits import DecodeLimiter, UploadBuffer
from kerasrecipes.commands.serve.uploads import parse_upload
from kerasrecipes.data.pixel_loader import load_pixels
from kerasrecipes.errors import InputError
from kerasrecipes.images import decoder
from kerasrecipes.inference.base import Predictor
from kerasrecipes.inference.prediction_writer import create_error_record
from kerasrecipes.tasks.task import Task

BUFFERED_UPLOAD_COUNT = 32  # of the largest allowed size
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; img-src data: blob:; connect-src 'self'; style-src 'unsafe-inline'; script-src 'unsafe-inline'"
)


class QueryOptions(BaseModel, extra="forbid"):
    name: str | None = None
    top: PositiveInt = 1
    probabilities: bool = False
    heat_map: bool = False


def make_app(predictor: Predictor, max_bytes: int, hosts: Sequence[str], origin_hosts: Sequence[str]) -> Starlette:
    """`hosts` are the accepted Host headers. Pages on `origin_hosts` may POST, as may the server's own page."""
    batcher, page = Batcher(predictor), resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    upload_buffer, decode_limiter = UploadBuffer(max_bytes, BUFFERED_UPLOAD_COUNT * max_bytes), DecodeLimiter()

    async def get_page(request: Request) -> Response:
        return HTMLResponse(page, headers={"Content-Security-Policy": _CONTENT_SECURITY_POLICY})

    async def get_health(request: Request) -> Response:
        classes = predictor.task.class_names
        fields = {"status": "ok", "run": predictor.name, "classes": classes, "max_bytes": max_bytes}
        return _make_json_response(fields | {"thresholds": _get_thresholds(predictor.task)})

    async def predict_file(name: str, content: bytes, options: QueryOptions) -> dict[str, Any]:
        header = await asyncio.to_thread(_read_header, content, name)
        async with decode_limiter.reserve_memory(header):  # until the response, as a heat map decodes again
            decoded = await asyncio.to_thread(_decode_upload, predictor, name, content, options)
            return await asyncio.wrap_future(batcher.submit_request(decoded))

    async def try_predict_file(name: str, content: bytes, options: QueryOptions) -> dict[str, Any]:
        try:
            return await predict_file(name, content, options)
        except (HTTPException, InputError) as error:
            message = error.detail if isinstance(error, HTTPException) else str(error)
            return create_error_record(predictor.task, name, message, options.top, options.probabilities)

    async def post_prediction(request: Request) -> Response:
        _validate_origin(request, origin_hosts)
        _parse_options(request.query_params, predictor.task)  # before the body is received
        upload_buffer.validate_size(int(request.headers.get("content-length", 0)))
        async with upload_buffer.receive_body(request.stream(), partial(parse_upload, request.headers)) as upload:
            options = _parse_options({**request.query_params, **upload.fields}, predictor.task)
            files = [(options.name or name or "upload", content) for name, content in upload.files]
            if len(files) == 1:
                return _make_json_response(await predict_file(*files[0], options))
            if options.name:
                raise InputError(f"name: expected a form with one file, got {len(files)}, which have their own names.")
            records = await asyncio.gather(*(try_predict_file(*file, options) for file in files))
            return Response("".join(json.dumps(record) + "\n" for record in records), media_type="application/x-ndjson")

    return Starlette(
        routes=[
            Route("/", get_page),
            Route("/health", get_health),
            Route("/predict", post_prediction, methods=["POST"]),
        ],
        middleware=[Middleware(TrustedHostMiddleware, allowed_hosts=hosts)],
        exception_handlers={HTTPException: _handle_error, InputError: _handle_error},
    )


def _get_thresholds(task: Task) -> dict[str, float]:
    """Return, for each class that has one, the probability from which it is predicted."""
    thresholds = dict(zip(task.classes, task.thresholds, strict=True)) if task.thresholds else {}
    if task.positive is not None and task.threshold is not None:
        thresholds[task.positive] = task.threshold
    return thresholds


def _validate_origin(request: Request, origin_hosts: Sequence[str]) -> None:
    """Browsers send a POST from any site without a preflight, and identify the site in these headers."""
    origin = request.headers.get("origin")
    # Sec-Fetch-Site stays correct behind a proxy that rewrites Host.
    if origin is None or request.headers.get("sec-fetch-site") == "same-origin":
        return
    authority = origin.lower().partition("://")[2]
    is_allowed = any(fnmatch(authority, host) or fnmatch(authority, f"{host}:*") for host in origin_hosts)
    if not is_allowed and authority != request.headers.get("host", "").lower():
        raise HTTPException(403, f'Expected the server\'s own Origin or a name from --allow-host, got "{origin}".')


def _parse_options(values: Mapping[str, str], task: Task) -> QueryOptions:
    try:
        options = QueryOptions.model_validate({name: value or "true" for name, value in values.items()})
    except ValidationError as error:
        first_error = error.errors()[0]
        option_names = ", ".join(QueryOptions.model_fields)
        raise InputError(f"{first_error['loc'][0]}: {first_error['msg']}. The options are {option_names}.") from None
    task.validate_prediction_options(options.top, options.probabilities)
    return options


def _read_header(content: bytes, name: str) -> decoder.ImageHeader:
    try:
        return decoder.read_header(content)
    except (decoder.UnreadableError, decoder.MissingDecoderError) as error:
        raise HTTPException(413 if isinstance(error, decoder.TooManyPixelsError) else 400, f"{name} {error}.") from None


def _decode_upload(predictor: Predictor, name: str, content: bytes, options: QueryOptions) -> PredictionRequest:
    """Decode before batching, so that a damaged or slow image affects only its own request."""
    example = replace(predictor.create_examples(content)[0], path=name)
    (pixels,) = load_pixels([example], predictor.image_format)
    return PredictionRequest(example, pixels, options.top, options.probabilities, options.heat_map)


async def _handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return _make_json_response({"error": error.detail}, status_code=error.status_code, headers=error.headers)
    return _make_json_response({"error": str(error)}, status_code=400)


def _make_json_response(values: dict[str, Any], **options: Any) -> Response:
    return Response(json.dumps(values) + "\n", media_type="application/json", **options)  # as `predict --json` does
