"""JSON messages between the coordinator and its workers, over pipes on one machine and sockets between several."""

import re
import socket
import threading
from contextlib import suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import answer_challenge, deliver_challenge
from typing import IO, Any

from pydantic import BaseModel

from kerasrecipes.commands.search.state import RecipeValues, Trial, TrialReport
from kerasrecipes.errors import InputError
from kerasrecipes.storage.record import CodeFingerprint

SECRET_VARIABLE = "KERASRECIPES_SECRET"
SOCKET_TIMEOUT_SECONDS = 60  # without a message, after which either end of a socket presumes the other dead
MAX_MESSAGE_BYTES = 2**24
CONNECTION_ERRORS = (OSError, EOFError, ValueError)  # ValueError: a malformed message or a closed channel


class WorkerConfig(BaseModel):
    """The coordinator's first message: the settings that make all workers' scores comparable."""

    version: str
    recipe: RecipeValues
    data_fingerprint: str
    folds: int | None
    seed: int
    training_code: dict[str, CodeFingerprint] = {}


class Request(BaseModel):
    """A worker's request for a trial, with the report of its previous one."""

    reports: dict[int, TrialReport] = {}  # by the trial's number


class Reply(BaseModel):
    """If `trial` is None and `finished` is False, the worker must repeat its request."""

    trial: Trial | None
    finished: bool


class Channel:
    """Length-prefixed messages. An empty message is a heartbeat.

    multiprocessing's Connection has no timeout for a partial message, and its Listener has no IPv6.
    """

    def __init__(self, reader: IO[bytes], writer: IO[bytes]) -> None:
        self.reader, self.writer, self._write_lock = reader, writer, threading.Lock()

    def send_bytes(self, message: bytes) -> None:
        with self._write_lock:
            self.writer.write(len(message).to_bytes(4) + message)
            self.writer.flush()

    def recv_bytes(self, max_bytes: int = MAX_MESSAGE_BYTES) -> bytes:
        header = self.reader.read(4)
        if len(header) < 4 or (length := int.from_bytes(header)) > max_bytes:
            raise EOFError("the connection has ended")
        return self.reader.read(length)

    def send(self, message: BaseModel) -> None:
        self.send_bytes(message.model_dump_json().encode())

    def receive[Message: BaseModel](self, message_class: type[Message]) -> Message:
        return message_class.model_validate_json(next(filter(None, iter(self.recv_bytes, None))))

    def close(self) -> None:
        for stream in (self.writer, self.reader):
            with suppress(OSError):  # buffered data can't be flushed to a closed peer
                stream.close()


def authenticate(connection: socket.socket, secret: str, *, is_coordinator: bool) -> Channel:
    """Run a mutual challenge-response on `secret`, the worker first. The returned channel owns `connection`."""
    with connection:
        connection.settimeout(SOCKET_TIMEOUT_SECONDS)
        channel: Any = Channel(connection.makefile("rb"), connection.makefile("wb"))
    try:
        for step in (deliver_challenge, answer_challenge) if is_coordinator else (answer_challenge, deliver_challenge):
            step(channel, secret.encode(errors="replace"))
    except (AuthenticationError, AssertionError, *CONNECTION_ERRORS):  # AssertionError: a malformed challenge
        channel.close()
        raise
    return channel


def parse_address(option: str, address: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?!unix:)([\w.-]+|\[[0-9a-fA-F:]+\]):(\d{1,5})", address)
    if not match or int(match[2]) > 65535:
        raise InputError(f'{option}: expected HOST:PORT, such as 127.0.0.1:8470, got "{address}".')
    return match[1].strip("[]"), int(match[2])
