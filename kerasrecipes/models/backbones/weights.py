"""Locate a backbone's files: in a local directory, in a run, or on Hugging Face."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kerasrecipes.errors import InputError
from kerasrecipes.recipe.schema import Model
from kerasrecipes.storage.record import MODEL_FILE, RESULT_FILE
from kerasrecipes.system.atomic_io import write_text

WEIGHTS_FILE = "model.safetensors"
_COMMIT_HASH = re.compile(r"[0-9a-f]{40}")
_CLIENT_SETTINGS_LOCK = threading.Lock()


def resolve_weights_file(path: Path) -> Path:
    if not path.is_dir():
        return path
    return path / (MODEL_FILE if (path / RESULT_FILE).is_file() else WEIGHTS_FILE)


def hash_weights(model: Model) -> str | None:
    """Return the hash of the local file of `model.weights` or else of `model.backbone`, or None if there is none."""
    from kerasrecipes.data.memoize import hash_file

    path = resolve_weights_file(model.weights) if isinstance(model.weights, Path) else model.backbone_file
    return hash_file(path) if path and path.is_file() else None


def hash_teacher(model: Model) -> str | None:
    return hash_weights(Model(weights=model.teacher)) if model.teacher else None


def download_file(repository: str, filename: str, revision: str | None) -> Path:
    """Return the file's path in the client's cache. A cached file needs no request."""
    # Imported here because checking a recipe that names a built-in backbone does not need them.
    import huggingface_hub

    from kerasrecipes.system.progress import log_info

    try:
        cached = huggingface_hub.try_to_load_from_cache(repository, filename, revision=revision)
        if isinstance(cached, str):
            return Path(cached)
        log_info(f"Downloading {filename} of {repository}")
        with _disable_client_logs_and_telemetry():
            return Path(huggingface_hub.hf_hub_download(repository, filename, revision=revision))
    except Exception as error:  # the client passes on the errors of whichever transport its version uses
        raise InputError(_describe_download_error(error, repository, filename, revision)) from error


def download_pinned(repository: str, filename: str, revision: str) -> Path:
    """Like `download_file`, but a branch or tag keeps the commit that it had on first use.

    Every program that shares the client's cache moves refs/<revision>, so the commit is kept in a separate ref.
    """
    import huggingface_hub

    if _COMMIT_HASH.fullmatch(revision):
        return download_file(repository, filename, revision)
    pinned_ref = f"kerasrecipes/{revision}"
    if isinstance(cached := huggingface_hub.try_to_load_from_cache(repository, filename, revision=pinned_ref), str):
        return Path(cached)
    path = download_file(repository, filename, revision)  # <repository>/snapshots/<commit>/<filename>
    ref_file = path.parents[2] / "refs" / pinned_ref
    with suppress(OSError):  # a read-only cache; the run still records the commit
        ref_file.parent.mkdir(parents=True, exist_ok=True)
        write_text(ref_file, path.parent.name)
    return path


@contextmanager
def _disable_client_logs_and_telemetry() -> Iterator[None]:
    """The client has these two settings only for the whole process, so they are restored after each download."""
    from huggingface_hub import constants, logging

    with _CLIENT_SETTINGS_LOCK:
        logger = logging.get_logger()
        level, is_telemetry_disabled = logger.level, constants.HF_HUB_DISABLE_TELEMETRY
        logger.setLevel(logging.ERROR)  # it warns at every retry, and a failure gives the cause once
        constants.HF_HUB_DISABLE_TELEMETRY = True
        try:
            yield
        finally:
            logger.setLevel(level)
            constants.HF_HUB_DISABLE_TELEMETRY = is_telemetry_disabled


def _describe_download_error(error: Exception, repository: str, filename: str, revision: str | None) -> str:
    from huggingface_hub import errors

    url = f"https://huggingface.co/{repository}"
    match error:
        case errors.GatedRepoError():
            return f"{repository} is gated.\nAccept its terms at {url}, then log in with `hf auth login`."
        case errors.RepositoryNotFoundError():
            return (
                f"Hugging Face has no public repository {repository}.\n"
                f"Check the spelling against {url}. If it is private, log in with `hf auth login`."
            )
        case errors.RevisionNotFoundError():
            return f'{repository} has no revision "{revision}".\nName a branch, a tag or a commit of {url}.'
        case errors.RemoteEntryNotFoundError() if filename == WEIGHTS_FILE:
            return (
                f"{repository} has no {filename}. Pickled files (.bin, .pt, .pth) and shards are never read.\n"
                "Choose a repository that has one, or save the weights as one safetensors file and set model.weights."
            )
        case errors.RemoteEntryNotFoundError():
            return f"{repository} has no {filename}.\nChoose an image model that timm or transformers saved."
    # The client wraps a refused connection or offline mode in a general "not in the local cache".
    cause = error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error
    reason = str(cause).strip().partition("\n")[0] or type(cause).__name__
    return (
        f"could not download {filename} of {repository}: {reason}\n"
        f"Fetch {WEIGHTS_FILE} and the .json files from {url}/tree/{revision or 'main'} into a directory, "
        "and set model.weights to that directory."
    )
