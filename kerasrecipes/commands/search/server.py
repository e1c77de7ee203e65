"""The coordinator's server. One thread reads from each worker, and only the calling thread changes the search."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress
from importlib.metadata import version
from multiprocessing import AuthenticationError
from queue import Empty, SimpleQueue

from kerasrecipes.commands.search import protocol, worker
from kerasrecipes.commands.search.coordinator import Coordinator
from kerasrecipes.commands.search.protocol import CONNECTION_ERRORS, SECRET_VARIABLE, Channel, Reply, Request
from kerasrecipes.errors import InputError, KerasRecipesError
from kerasrecipes.system.environment import GPU_MEMORY_GROWTH
from kerasrecipes.system.progress import log_info
from kerasrecipes.system.user_modules import IMPORTED_MODULES

POLL_INTERVAL_SECONDS = 0.2
SHUTDOWN_TIMEOUT_SECONDS = 3
MIN_SECRET_LENGTH = 16
MAX_CONCURRENT_HANDSHAKES = 64  # bounds the threads and file descriptors of unauthenticated clients


def serve_trials(coordinator: Coordinator, worker_count: int, listen: str | None) -> None:
    """Serve trials to `worker_count` local workers, and to remote ones at `listen`, until the search is finished."""
    server = _Server(coordinator)
    with ExitStack() as stack:
        stack.callback(server.close)
        if listen:
            stack.enter_context(server.listen(listen))
        for _ in range(worker_count):
            server.start_worker()
        while not coordinator.finished:
            if not server.processes and not listen:
                raise KerasRecipesError("Every worker stopped early. Give the same command again to resume.")
            server.handle_request()
        deadline = time.monotonic() + SHUTDOWN_TIMEOUT_SECONDS
        while server.remote_channels and time.monotonic() < deadline:
            server.handle_request()


class _Server:
    def __init__(self, coordinator: Coordinator) -> None:
        self.coordinator, self.is_closed = coordinator, False
        self.processes: dict[Channel, subprocess.Popen[bytes]] = {}
        self.remote_channels: set[Channel] = set()
        self.requests: SimpleQueue[tuple[Channel, Request | None]] = SimpleQueue()  # None for a disconnection
        self.temp_directory = coordinator.checkpoints.directory / "scratch"  # killed workers can't delete their own
        self.worker_config = protocol.WorkerConfig(
            version=version("kerasrecipes"),
            recipe=coordinator.state.recipe,
            data_fingerprint=coordinator.state.data_fingerprint,
            folds=coordinator.recipe.trial_folds,
            seed=coordinator.recipe.data.split.seed,
            training_code=coordinator.state.training_code,
        )

    def start_worker(self) -> None:
        self.temp_directory.mkdir(exist_ok=True)
        command = [sys.executable, "-P", "-m", worker.__name__, str(self.coordinator.checkpoints.directory)]
        command += [str(part) for module in IMPORTED_MODULES.items() for part in module]
        environment = {**GPU_MEMORY_GROWTH, **os.environ, "TMPDIR": str(self.temp_directory.resolve())}
        # In a new session, the worker gets no Ctrl-C; the coordinator stops it.
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True, env=environment
        )
        assert process.stdin and process.stdout
        channel = Channel(process.stdout, process.stdin)
        self.processes[channel] = process
        threading.Thread(target=self._read_requests, args=[channel], daemon=True).start()

    def listen(self, address: str) -> socket.socket:
        configured_secret = os.environ.get(SECRET_VARIABLE)
        secret = configured_secret or secrets.token_hex(16)
        if len(secret) < MIN_SECRET_LENGTH:
            raise InputError(f"{SECRET_VARIABLE}: expected at least {MIN_SECRET_LENGTH} characters, got {len(secret)}.")
        host, port = protocol.parse_address("listen", address)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            listener = socket.create_server((host, port), family=family, dualstack_ipv6=host == "::")
        except (OSError, ValueError):
            raise InputError(f"Can't listen on {address}: expected a local address with a free port.") from None
        listener.settimeout(POLL_INTERVAL_SECONDS)  # closing a socket does not wake a thread that waits on it
        threading.Thread(target=self._accept_connections, args=[listener, secret], daemon=True).start()
        hint = f"the same {SECRET_VARIABLE}" if configured_secret else f"{SECRET_VARIABLE}={secret}"
        log_info(f"Listening on {address.rpartition(':')[0]}:{listener.getsockname()[1]}. Workers --join with {hint}")
        return listener

    def handle_request(self) -> None:
        """Handle one request or one disconnection, if any is queued."""
        try:
            channel, request = self.requests.get(timeout=POLL_INTERVAL_SECONDS)
        except Empty:
            return
        if request is None:
            self._remove_worker(channel)
            return
        for trial_number, report in request.reports.items():
            self.coordinator.finish_trial(channel, trial_number, report)
        reply = Reply(trial=self.coordinator.assign_trial(channel), finished=self.coordinator.finished)
        with suppress(*CONNECTION_ERRORS):  # the reader thread queues the disconnection
            channel.send(reply)

    def close(self) -> None:
        self.is_closed = True
        for process in self.processes.values():
            process.kill()
            process.wait()
        shutil.rmtree(self.temp_directory, ignore_errors=True)

    def _remove_worker(self, channel: Channel) -> None:
        self.remote_channels.discard(channel)
        if process := self.processes.pop(channel, None):
            process.kill()
            if process.wait() == worker.IO_ERROR_EXIT_CODE:
                raise KerasRecipesError("A worker had an I/O error. Fix it, and give the same command to resume.")
        if self.coordinator.requeue_trial(channel) and process:  # one that died without a trial would die again
            self.start_worker()

    def _accept_connections(self, listener: socket.socket, secret: str) -> None:
        handshakes = threading.Semaphore(MAX_CONCURRENT_HANDSHAKES)

        def handle_connection(connection: socket.socket) -> None:
            try:
                channel = protocol.authenticate(connection, secret, is_coordinator=True)
            except (AuthenticationError, AssertionError, *CONNECTION_ERRORS):
                return
            finally:
                handshakes.release()
            self.remote_channels.add(channel)
            self._read_requests(channel)

        while handshakes.acquire() and not self.is_closed:
            try:
                threading.Thread(target=handle_connection, args=[listener.accept()[0]], daemon=True).start()
            except OSError:  # a timeout, or the listener is closed
                handshakes.release()

    def _read_requests(self, channel: Channel) -> None:
        with suppress(*CONNECTION_ERRORS):
            channel.send(self.worker_config)
            while (request := channel.receive(Request)) and not self.is_closed:
                self.requests.put((channel, request))
        channel.close()
        self.requests.put((channel, None))
