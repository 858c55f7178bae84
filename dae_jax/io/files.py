"""Validation of local paths, conversion of I/O errors, and atomic replacement of files."""

import contextlib
import errno
import functools
import glob
import os
import pathlib
import re
import shutil
import stat
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from dae_jax.errors import DaeError, summarize_error

PathLike = str | os.PathLike[str]
PARTIAL_PREFIX = ".partial-"


def parse_local_path(path: PathLike) -> pathlib.Path:
    """Returns `path` as a `pathlib.Path`, with `~` expanded.

    Raises:
        DaeError: If `path` is a URL, which `pathlib` would parse as a relative path under a
            directory such as `gs:`. A scheme followed by a single slash also counts as a URL,
            because `pathlib` normalises `gs://bucket` to `gs:/bucket`.
    """
    if re.match(r"[a-zA-Z][\w+.-]+:/", os.fspath(path)):
        raise DaeError(f"{path} is a URL: copy or mount its files locally, and pass that path.")
    return pathlib.Path(path).expanduser()


@contextlib.contextmanager
def convert_errors(prefix: str, suffix: str = "", max_length: int = 200) -> Iterator[None]:
    """Converts the many exception types of codecs, Orbax and TFDS to a one-line `DaeError`.

    Args:
        prefix: The text of the message before the summary of the original exception.
        suffix: The text after the summary.
        max_length: The maximum length of the summary.

    Raises:
        DaeError: If the block raises an exception. An existing `DaeError` propagates unchanged.
    """
    try:
        yield
    except DaeError:
        raise
    except Exception as error:
        raise DaeError(prefix + summarize_error(error)[:max_length].rstrip(".") + suffix) from error


def remove_partial_files(directory: pathlib.Path) -> None:
    """Recursively deletes the entries of `directory` whose names start with `PARTIAL_PREFIX`.

    Interrupted atomic writes leave these entries. No process may be writing to `directory`.
    """
    for path in list(directory.rglob(f"{PARTIAL_PREFIX}*")):
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)


def defer_interrupts[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Returns a wrapper that defers `KeyboardInterrupt` until `function` has returned.

    The wrapper runs `function` in a worker thread, because only the main thread receives signals.
    Inside Orbax or `shutil.rmtree`, an interrupt can be misreported as an I/O error.
    """

    @functools.wraps(function)
    def run_function_in_thread(*args: P.args, **kwargs: P.kwargs) -> T:
        with ThreadPoolExecutor(1) as executor:
            # Start the worker first: shutdown does not join a thread whose start was interrupted.
            executor.submit(lambda: None).result()
            return executor.submit(function, *args, **kwargs).result()

    return run_function_in_thread


@contextlib.contextmanager
def write_atomically(path: pathlib.Path) -> Iterator[pathlib.Path]:
    """Yields a temporary path, which replaces `path` if the block exits without an exception.

    If `path` is a symbolic link, its target is replaced. An existing file keeps its permissions,
    and only the current user can read the new content before the replacement.

    Raises:
        OSError: If `path` exists and is not a regular file, or the write fails.
    """
    import psutil  # Imported lazily, to keep `dae --help` fast.

    path.parent.mkdir(parents=True, exist_ok=True)
    target_path = path.resolve()
    if target_path.exists() and not target_path.is_file():
        raise OSError(errno.EINVAL, "Not a regular file", str(path))
    for stale_path in target_path.parent.glob(f"{PARTIAL_PREFIX}*-{glob.escape(path.name)}"):
        pid = stale_path.name.removeprefix(PARTIAL_PREFIX).removesuffix(f"-{path.name}")
        if pid.isdigit() and not psutil.pid_exists(int(pid)):
            stale_path.unlink(missing_ok=True)
    # Writers select the format by extension, so the name ends in `path.name`, even for a symlink.
    partial_path = target_path.with_name(f"{PARTIAL_PREFIX}{os.getpid()}-{path.name}")
    try:
        if target_path.exists():
            partial_path.touch(0o600)
            partial_path.chmod(0o600)  # A killed process with the same PID may have left the file.
        yield partial_path
        if target_path.exists():
            _copy_permissions(target_path, partial_path)
        partial_path.replace(target_path)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
    finally:
        partial_path.unlink(missing_ok=True)


def _copy_permissions(source: pathlib.Path, destination: pathlib.Path) -> None:
    """Copies the permissions of `source` to `destination`, and the owner and group if permitted.

    If the group is copied, the permissions include the mode and the access control list.
    """
    metadata = source.stat()
    for uid, gid in ((-1, metadata.st_gid), (metadata.st_uid, -1)) if os.name == "posix" else ():
        with contextlib.suppress(OSError):
            os.chown(destination, uid, gid)
    if destination.stat().st_gid == metadata.st_gid:
        shutil.copystat(source, destination)
        os.utime(destination)
    else:
        # The group differs, so it gets only the permissions that `source` grants to other users.
        group_bits = (metadata.st_mode & stat.S_IRWXO) << 3
        destination.chmod(stat.S_IMODE(metadata.st_mode) & ~stat.S_IRWXG | group_bits)


def write_text(path: pathlib.Path, text: str) -> None:
    """Writes `text` to `path` atomically, as UTF-8."""
    with write_atomically(path) as partial_path:
        partial_path.write_text(text, encoding="utf-8")
