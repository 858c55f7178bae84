"""Exception and warning types, and the checks and formatting that error messages share."""

import contextlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any


class DaeError(ValueError):
    """An invalid input or setting.

    The message states the cause and the fix. The command line prints it without a traceback.
    """


class DivergedError(DaeError):
    """Raised when every run of a sweep has diverged or collapsed.

    Attributes:
        rows: One dictionary of settings and metrics for each run.
    """

    rows: Sequence[dict[str, Any]] = ()


class NoEffectError(DaeError):
    """Raised when the option `setting` does not apply to a run, for the given `reason`."""

    def __init__(self, setting: str, reason: str) -> None:
        super().__init__(setting, reason)
        self.setting, self.reason = setting, reason

    def __str__(self) -> str:
        return f"{self.setting} has no effect {self.reason}: leave {self.setting} out."


class GapsWarning(UserWarning):
    """Warns that missing values remain after imputation.

    Attributes:
        counts: The number of remaining missing values, by column name.
    """

    def __init__(self, counts: Mapping[str, int]) -> None:
        super().__init__(counts)
        self.counts = counts

    def __str__(self) -> str:
        summary = ", ".join(
            f"{count:,} in {name!r}" for name, count in list(self.counts.items())[:20]
        )
        ellipsis = ", …" * (len(self.counts) > 20)
        return f"Missing values remain in columns that are not imputed: {summary}{ellipsis}."


def lookup_option[T](setting: str, value: str | T, options: Mapping[str, T]) -> T:
    """Resolves an option that is either a registered name or a custom implementation.

    Args:
        setting: The name of the setting, for the error message.
        value: A key of `options`, or an object of any type other than `str`.
        options: The registered implementations, by name.

    Returns:
        `options[value]` if `value` is a string, or else `value`.

    Raises:
        DaeError: If `value` is a string that is not in `options`.
    """
    if not isinstance(value, str):
        return value
    if value not in options:
        raise DaeError(f"Unknown {setting} {value!r}: use one of {', '.join(options)}.")
    return options[value]


def summarize_error(error: BaseException) -> str:
    """Returns up to 200 characters of the first line of `error`, to quote in another message."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:200]


def escape_control_characters(text: str) -> str:
    r"""Escapes the non-printable characters of `text`, such as terminal control sequences.

    Returns:
        A string that is safe to print even if `text` comes from an untrusted file.

    Examples:
        >>> print(escape_control_characters("a\x1b[2Jb"))
        a\x1b[2Jb
    """
    return "".join(
        character if character.isprintable() else ascii(character)[1:-1] for character in text
    )


@contextlib.contextmanager
def preserve_root_logger() -> Iterator[None]:
    """Prevents absl, which Orbax and TFDS log through, from adding a handler to the root logger."""
    null_handler = logging.NullHandler()
    logging.root.addHandler(null_handler)
    try:
        yield
    finally:
        logging.root.removeHandler(null_handler)


def check_shape[T](function_name: str, array: T, expected_shape: tuple[int, ...]) -> T:
    """Checks the shape of a custom function's output, where broadcasting would mask a mismatch.

    Args:
        function_name: The name of the function, for the error message.
        array: The output of the function.
        expected_shape: The shape that `array` must have.

    Returns:
        `array`, unchanged.

    Raises:
        DaeError: If `array` does not have `expected_shape`.
    """
    if (actual_shape := getattr(array, "shape", ())) != expected_shape:
        raise DaeError(
            f"The {function_name} must return shape {expected_shape}, not {actual_shape}."
        )
    return array


@contextlib.contextmanager
def require_package(package: str, feature: str) -> Iterator[None]:
    """Converts `ModuleNotFoundError` to a `DaeError` stating that `feature` requires `package`."""
    try:
        yield
    except ModuleNotFoundError:
        raise DaeError(f"{feature} requires an optional package: pip install {package}.") from None
