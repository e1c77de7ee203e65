"""Exit codes: 0 for success, 2 for invalid input, 130 for an interruption, 1 for any other error."""

import io
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from kerasrecipes.errors import InputError, KerasRecipesError
from kerasrecipes.system.environment import tune_process
from kerasrecipes.system.progress import escape_control_characters


@contextmanager
def _handle_interrupts() -> Iterator[None]:
    """Raise KeyboardInterrupt on SIGINT and SIGTERM. TensorFlow's C++ code can turn it into another exception."""
    received_signals = []

    def raise_interrupt(signum: int, frame: object) -> None:
        received_signals.append(signum)
        raise KeyboardInterrupt

    handled = [signum for signum in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(signum) != signal.SIG_IGN]
    previous_handlers = {signum: signal.signal(signum, raise_interrupt) for signum in handled}
    try:
        yield
    except Exception:
        if not received_signals:
            raise
        interruption = KeyboardInterrupt()
        interruption.add_note("Give the same command again to resume.")
        raise interruption from None
    finally:
        for signum, handler in previous_handlers.items():
            signal.signal(signum, handler)


class CommandGroup(click.Group):
    def invoke(self, context: click.Context) -> Any:
        tune_process()
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # its encoding may not cover a class name
        try:
            with _handle_interrupts():
                return super().invoke(context)
        except KerasRecipesError as error:
            message, exit_code = str(error), 2 if isinstance(error, InputError) else 1
        except KeyboardInterrupt as interruption:
            message, exit_code = " ".join(["Interrupted.", *getattr(interruption, "__notes__", ())]), 130
        except BrokenPipeError:
            raise  # click exits silently
        except OSError as error:
            message, exit_code = "\n".join([str(error), *getattr(error, "__notes__", ())]), 1
        click.echo(escape_control_characters(message), err=True)
        raise click.exceptions.Exit(exit_code)
