"""The run directory: one run's configuration and latest checkpoint, locked by one process."""

import contextlib
import functools
import json
import pathlib
import shutil
import time
from collections.abc import Callable, Iterator
from typing import Any

import filelock
import jax

from dae_jax.backend import hardware
from dae_jax.errors import DaeError
from dae_jax.io import storage
from dae_jax.io.files import PARTIAL_PREFIX, defer_interrupts, remove_partial_files, write_text

# Receives a stored config.json and the current run's identity, and returns the migrated config.
ConfigMigration = Callable[[dict[str, Any], dict[str, Any]], dict[str, Any]]

CHECKPOINT_SECONDS = 5.0
# The ratio of the checkpoint interval to a save's duration. Saves take under 2% of the run time.
_INTERVAL_PER_SAVE_DURATION = 50
# Suspending a process during a save inflates the measured duration, so the interval is capped.
_MAX_INTERVAL_SECONDS = 900.0
# This write throughput is assumed until the duration of a save has been measured.
_ASSUMED_BYTES_PER_SECOND = 3e8
_LOCK_FILE = ".lock"


# Orbax's `CheckpointManager` would replace only the five lines that number and delete checkpoints.
# `storage` already writes atomically, for models too, and its layout (a checksummed description
# beside the arrays) would need a custom Orbax handler, which is longer than those lines.
class CheckpointStore:
    """Numbered checkpoints in `directory`, of which only the latest is retained."""

    def __init__(self, directory: pathlib.Path) -> None:
        self.directory = directory
        self._last_save_time, self._save_seconds = time.monotonic(), 0.0

    def _list_checkpoint_numbers(self) -> list[int]:
        return sorted(int(path.name) for path in self.directory.glob("[0-9]*"))

    def load_latest[T](self, parse: Callable[[dict[str, Any]], T]) -> T | None:
        """Returns the result of `parse` on the latest checkpoint, or None if there is none.

        `parse` receives a dict whose "state" key holds the saved tree.
        """
        if not (checkpoint_numbers := self._list_checkpoint_numbers()):
            return None
        path = self.directory / str(checkpoint_numbers[-1])
        with storage.translate_load_errors(path, "checkpoint", "delete it to restart the run."):
            return parse(storage.read_tree(path, "checkpoint"))

    def save_if_due(self, get_state: Callable[[], dict[str, Any]], state_bytes: int = 0) -> None:
        """Saves `get_state()` as a checkpoint if the checkpoint interval has elapsed.

        The interval is `_INTERVAL_PER_SAVE_DURATION` times the duration of the last save, clipped
        between `CHECKPOINT_SECONDS` and `_MAX_INTERVAL_SECONDS`. Before the first save, that
        duration is estimated from the state's size, `state_bytes`.
        """
        save_seconds = self._save_seconds or state_bytes / _ASSUMED_BYTES_PER_SECOND
        interval = max(CHECKPOINT_SECONDS, _INTERVAL_PER_SAVE_DURATION * save_seconds)
        deadline = self._last_save_time + min(interval, _MAX_INTERVAL_SECONDS)
        if hardware.broadcast_decision(time.monotonic() >= deadline):
            self.save(get_state)

    def save(self, get_state: Callable[[], dict[str, Any]]) -> None:
        """Writes `get_state()` as a new checkpoint, and only then deletes the previous ones."""
        start_time, state = time.monotonic(), get_state()
        if jax.process_index() == 0:
            previous_checkpoint_numbers = self._list_checkpoint_numbers()
            path = self.directory / str(max(previous_checkpoint_numbers, default=0) + 1)
            storage.write_tree(path, "checkpoint", {"state": state})
            for checkpoint_number in previous_checkpoint_numbers:
                previous_path = self.directory / str(checkpoint_number)
                defer_interrupts(functools.partial(shutil.rmtree, previous_path))()
        self._last_save_time = time.monotonic()
        self._save_seconds = self._last_save_time - start_time


@contextlib.contextmanager
def lock_run_directory(
    directory: pathlib.Path,
    identity: dict[str, Any],
    user_specified: list[str],
    migrate_config: ConfigMigration,
) -> Iterator[CheckpointStore]:
    """Locks `directory` for one run, and writes its config.json if the run is new.

    Args:
        directory: The run directory, which is created if necessary.
        identity: The settings and fingerprints that must match for a stored run to resume.
        user_specified: The names of the settings that the user specified.
        migrate_config: Converts a stored config.json for the comparison with `identity`.

    Yields:
        The `CheckpointStore` of the run.

    Raises:
        DaeError: If `directory` holds another run or unrelated files, or another process has
            locked it. The directory is then unchanged.
    """
    check_identity(directory, identity, migrate_config)
    with contextlib.ExitStack() as exit_stack:
        if jax.process_index() == 0:
            directory.mkdir(parents=True, exist_ok=True)
            try:
                exit_stack.enter_context(filelock.FileLock(directory / _LOCK_FILE, timeout=0))
            except filelock.Timeout:
                raise DaeError(
                    f"{directory} is in use by another process: wait, or use another workdir."
                ) from None
            # Another process may have written config.json before the lock was acquired.
            check_identity(directory, identity, migrate_config)
            remove_partial_files(directory)
            if not (directory / "config.json").exists():
                metadata = {"given": user_specified, "format_version": storage.FORMAT_VERSION}
                write_config(directory, identity | metadata)
        yield CheckpointStore(directory / "checkpoints")


def write_config(directory: pathlib.Path, config: dict[str, Any]) -> None:
    """Writes `config` atomically as the config.json of `directory`, in process 0 only."""
    if jax.process_index() == 0:
        text = json.dumps(config, indent=2, ensure_ascii=False) + "\n"
        write_text(directory / "config.json", text)


def read_stored_config(directory: pathlib.Path) -> dict[str, Any] | None:
    """Reads the config.json of the run in `directory`.

    Args:
        directory: The run directory, which need not exist.

    Returns:
        The stored configuration, or None if the directory is absent or empty.

    Raises:
        DaeError: If `directory` is a file, or holds files but no valid config.json.
    """
    if directory.is_file():
        raise DaeError(f"workdir {directory} is a file: specify a directory.")
    if all(
        path.name == _LOCK_FILE or path.name.startswith(PARTIAL_PREFIX)
        for path in directory.glob("*")
    ):
        return None
    with contextlib.suppress(OSError, ValueError):
        config = json.loads((directory / "config.json").read_text(encoding="utf-8"))
        if isinstance(config, dict) and config.keys() >= {"data_fingerprint", "upper_layers"}:
            return config
    raise DaeError(f"{directory} holds other files: use a new or empty workdir.")


def check_identity(
    directory: pathlib.Path, identity: dict[str, Any], migrate_config: ConfigMigration
) -> None:
    """Raises `DaeError` if the run stored in `directory` differs from `identity` in any key."""
    stored_config = read_stored_config(directory)
    stored_config = migrate_config(stored_config, identity) if stored_config else identity
    for name, value in identity.items():
        if stored_config.get(name) != value:
            raise DaeError(
                f"{directory} holds a different run ({name} was {stored_config.get(name)!s:.60}, "
                f"and is now {value!s:.60}): use another workdir."
            )
