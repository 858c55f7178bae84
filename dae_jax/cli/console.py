"""Console output: one-line errors and warnings, and the training progress bar."""

import atexit
import contextlib
import gc
import io
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from absl import app

from dae_jax.cli import process
from dae_jax.errors import DaeError, escape_control_characters

_BAR_FORMAT = "{desc} {percentage:3.0f}%|{bar:24}| {elapsed} elapsed, {remaining} remaining"


def configure_process() -> None:
    """Sets process-wide state, for a process that runs one command and then exits."""
    process.start_interrupt_watchdog()
    # By default JAX preallocates 75% of GPU memory, which leaves too little for a second command.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    # Skip the final garbage collection: process exit frees the same memory.
    atexit.register(gc.freeze)
    sys.unraisablehook = _handle_unraisable_exception
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Help texts and table values may contain characters that the encoding cannot represent.
        sys.stdout.reconfigure(errors="backslashreplace")


def run_with_error_handling(command: Callable[[], None]) -> int:
    """Calls `command`, and prints each warning, `DaeError` or `OSError` as one line on stderr.

    Returns:
        The exit code: 0 on success, 1 after a `DaeError` or an `OSError`, and 130 after a
        `KeyboardInterrupt`.
    """
    logging.getLogger("absl").setLevel(logging.CRITICAL)
    logging.getLogger("asyncio").setLevel(logging.CRITICAL)
    logging.getLogger().setLevel(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _print_warning
            command()
    except (DaeError, OSError) as error:
        print(f"error: {escape_control_characters(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(process.INTERRUPT_MESSAGE, file=sys.stderr)
        return 130
    return 0


def _handle_unraisable_exception(event: Any) -> None:
    """Passes `event` to the default unraisable hook, unless its error is "Event loop is closed".

    Orbax raises that error after it fails to read a corrupt file.
    """
    if str(event.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(event)


def _print_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"warning: {escape_control_characters(str(message))}", file=sys.stderr)


def run_binary(command: Callable[[], None]) -> None:
    """Runs `command` as the main function of an absl binary that takes no positional arguments."""

    def main(argv: list[str]) -> int:
        if argv[1:]:
            raise app.UsageError(f"Unexpected argument {argv[1]!r}: write flags as --name=value.")
        return run_with_error_handling(command)

    configure_process()
    app.run(main)


@contextlib.contextmanager
def open_progress_bar(title: str = "") -> Iterator[Callable[[str, float], None]]:
    """Opens a progress bar that shows the remaining time.

    Args:
        title: The text that precedes the stage name in the label of the progress bar.

    Yields:
        A `progress(stage, fraction)` callback that takes the stage name and the completed fraction
        of the work. Outside a terminal or a notebook, the bar is redrawn at most every 20 seconds.
    """
    from tqdm.auto import tqdm

    progress_bar: tqdm | None = None

    def update_bar(stage: str, fraction: float) -> None:
        nonlocal progress_bar
        label = f"{title} {stage}".strip()
        if progress_bar is None:
            refresh_interval = 0.2 if sys.stderr.isatty() or "ipykernel" in sys.modules else 20
            options = {"mininterval": refresh_interval, "miniters": 0, "smoothing": 0, "total": 1}
            # `initial` excludes the steps before a resume from the estimate of the rate.
            progress_bar = tqdm(desc=label, initial=fraction, bar_format=_BAR_FORMAT, **options)
        progress_bar.set_description_str(label, refresh=False)
        progress_bar.update(min(fraction, 1) - progress_bar.n)

    try:
        yield update_bar
        update_bar("done", 1)
    finally:
        if progress_bar is not None:
            progress_bar.close()
