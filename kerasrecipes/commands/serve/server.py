"""Open the listening socket and run uvicorn on it."""

import importlib.util
import ipaddress
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from kerasrecipes.errors import InputError
from kerasrecipes.inference.base import Predictor
from kerasrecipes.inference.loader import load
from kerasrecipes.system.atomic_io import PathLike
from kerasrecipes.system.progress import log_info

SHUTDOWN_TIMEOUT_SECONDS = 5  # for the requests in progress


def serve(
    run: Predictor | PathLike,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    max_megabytes: float = 32,
    allow_hosts: Sequence[str] = (),
) -> None:
    """Serve POST /predict, and an upload page at /, until interrupted. `run` may be an ONNX or LiteRT export.

    On loopback, it accepts only loopback names and `allow_hosts`, such as a reverse proxy's, as the Host header.
    """
    with start_server(run, host, port, max_megabytes, allow_hosts) as (url, thread):
        log_info(f"Serving on {url}")
        while thread.is_alive():
            thread.join(1)  # on Windows, a join without a timeout ignores Ctrl-C


@contextmanager
def start_server(
    run: Predictor | PathLike, host: str, port: int, max_megabytes: float, allow_hosts: Sequence[str] = ()
) -> Iterator[tuple[str, threading.Thread]]:
    """Run the server in a thread, which leaves a notebook's event loop and the signal handlers unchanged."""
    if not all(map(importlib.util.find_spec, ("starlette", "uvicorn", "python_multipart"))):
        raise InputError("Serving needs more packages: pip install starlette uvicorn python-multipart")
    import uvicorn

    from kerasrecipes.commands.serve.app import make_app

    predictor = run if isinstance(run, Predictor) else load(run)
    with _open_socket(host, port) as listener:
        address, port = listener.getsockname()[:2]
        url_host = f"[{host}]" if ":" in host else host
        # Prevents DNS rebinding, by which a web page could read the responses.
        hosts = ["localhost", "127.0.0.1", "[::1]", url_host, *allow_hosts]
        if not ipaddress.ip_address(address).is_loopback:
            hosts = hosts if allow_hosts else ["*"]
            log_info("Anyone who can reach this machine can use the model: there is no password and no encryption.")
        app = make_app(predictor, round(max_megabytes * 1e6), hosts, allow_hosts)
        options = {"log_config": None, "access_log": False, "timeout_graceful_shutdown": SHUTDOWN_TIMEOUT_SECONDS}
        server = uvicorn.Server(uvicorn.Config(app, **options))  # type: ignore[arg-type]
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield f"http://{url_host}:{port}", thread
        finally:
            server.should_exit = True
            thread.join()


def _open_socket(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InputError(
            f"Can't listen on {host}, port {port}: {error.strerror}. Choose another --port or --host."
        ) from None
    # Connections inherit this. Without it, each response body is delayed by about 40 ms after its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
