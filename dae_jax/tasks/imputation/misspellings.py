"""Distinguishes a misspelt category from a rare or new one."""

import re

import numpy as np
import pandas as pd

from dae_jax.preprocessing.preprocessor import UNSEEN_CATEGORY
from dae_jax.tables import value_formats
from dae_jax.tables.columns import Column

# A category with fewer training rows than this is rare. A rare category suggests that the column
# has further categories that are absent from the training data.
MIN_COMMON_COUNT = 20
# Names shorter than this that differ in one character, such as `LAX` and `LAS`, are treated as
# different categories.
_MIN_SUBSTITUTION_LENGTH = 5


def correct_categories(
    column: Column, series: pd.Series, codes: np.ndarray, counts: np.ndarray
) -> np.ndarray:
    """Corrects the `codes` of categories that occur at most once in the training data.

    Args:
        column: A categorical column.
        series: The values of `column`.
        codes: The category index of each value of `series`; `UNSEEN_CATEGORY` for a name that is
            absent from training, and NaN for a missing value.
        counts: The number of training rows of each category index.

    Returns:
        `codes`, in which a name that is one typo from exactly one recurring category has that
        category's index. Any other new name is NaN, to be imputed, if training suggests that the
        column has no further categories: it had several, and none was rare.
    """
    is_recurring = counts > 1
    is_closed = len(counts) > 1 and counts.min() >= MIN_COMMON_COUNT and not column.rare_counts
    corrected_codes = np.where((codes == UNSEEN_CATEGORY) & is_closed, np.nan, codes)
    candidate_codes = np.append(UNSEEN_CATEGORY, np.flatnonzero(~is_recurring))
    if not len(candidate_rows := np.flatnonzero(np.isin(codes, candidate_codes))):
        return corrected_codes
    # The last index of a column with rare categories is their pool, which has no name.
    named_count = column.category_count - bool(column.rare_counts)
    recurring_indices = np.flatnonzero(is_recurring[:named_count])

    def find_unique_match(name: str) -> int:
        matches = [i for i in recurring_indices if is_typo(name, column.categories[i])]
        return int(matches[0]) if len(matches) == 1 else -1

    indices, names = pd.factorize(value_formats.normalize_categories(series.iloc[candidate_rows]))
    matches = np.array(list(map(find_unique_match, names)))[indices]
    corrected_codes[candidate_rows[matches >= 0]] = matches[matches >= 0]
    return corrected_codes


def is_typo(name: str, category: str) -> bool:
    """Checks whether `name` is a misspelling of `category`.

    Returns:
        Whether the two strings differ by one insertion, deletion, substitution or transposition,
        and contain the same digits. A substitution or transposition counts only if `name` has at
        least `_MIN_SUBSTITUTION_LENGTH` characters.

    Examples:
        >>> [is_typo(name, "senior 1") for name in ("senoir 1", "senor 1", "junior 1", "senior 2")]
        [True, True, False, False]
    """
    shorter_name, longer_name = sorted((name, category), key=len)
    if len(longer_name) - len(shorter_name) > 1:
        return False
    mismatch_indices = (i for i, char in enumerate(shorter_name) if char != longer_name[i])
    start = next(mismatch_indices, len(shorter_name))
    left, right = shorter_name[start:], longer_name[start:]
    if len(left) < len(right):
        is_one_edit = left == right[1:]
    else:
        is_transposition = left == right[1::-1] + right[2:]
        is_one_edit = left[1:] == right[1:] or is_transposition
        is_one_edit &= len(name) >= _MIN_SUBSTITUTION_LENGTH
    return is_one_edit and re.findall(r"\d", name) == re.findall(r"\d", category)
