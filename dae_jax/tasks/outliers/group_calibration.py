"""Group-conditional calibration of the scores of rows whose only anomaly is a rare value.

The mixtures assign a high energy to every row with a rare flag, a rare category or a value in a
long tail. The rows that share such a value form a group, which contains a known fraction of the
training rows. The group's expected energy is the energy whose p-value equals that fraction. If the
group's median energy is higher, its energies are compressed until the median equals the expected
energy. Ranks within a group are preserved, so an outlier of a group still scores highest.
"""

from collections.abc import Iterator

import numpy as np

from dae_jax.tasks.outliers.conformal import CalibrationScores

# The nested groups in each tail of a numeric column have these numbers of rows, plus ties.
_GROUP_SIZES = np.array([8, 32, 128, 512])
_MAX_GROUP_FRACTION = 0.1


def fit_group_exponents(
    values: np.ndarray, medians: np.ndarray, energy: np.ndarray, pivot: float
) -> np.ndarray | None:
    """Fits an exponent that compresses the energies of each group of rows with a rare value.

    A group contains the rows whose value in one column lies in an interval. It is calibrated if its
    median energy exceeds the energy whose p-value equals the group's fraction of all rows.

    Args:
        values: [rows, columns] training values; NaN where one is missing or presumably an error.
        medians: The medians of the numeric columns, which are the first columns of `values`.
        energy: Each row's energy under the mixtures that were not fitted on that row.
        pivot: The energy that compression leaves unchanged.

    Returns:
        A [groups, 4] array with the column index, the lowest value, the highest value and the
        exponent of each calibrated group, or None if no group is calibrated.
    """
    group_statistics = [
        (index, low, high, np.median(energy[is_member]), is_member.mean())
        for index, column in enumerate(values.T)
        for low, high in _list_intervals(column, medians[index] if index < len(medians) else None)
        if (is_member := (column >= low) & (column <= high)).mean() < _MAX_GROUP_FRACTION
    ]
    groups = np.reshape(group_statistics, (-1, 5))
    expected_energy = CalibrationScores(np.sort(energy)).invert_tail(groups[:, 4])
    if not (is_excessive := groups[:, 3] > expected_energy).any():
        return None
    groups, expected_energy = groups[is_excessive], expected_energy[is_excessive]
    exponents = np.log(expected_energy / pivot) / np.log(groups[:, 3] / pivot)
    return np.column_stack([groups[:, :3], exponents])


def calibrate_energy(
    groups: np.ndarray | None, values: np.ndarray, energy: np.ndarray, pivot: float
) -> np.ndarray:
    """Returns each row's `energy`, compressed towards `pivot` if the row is in a rare group.

    `groups` is the result of `fit_group_exponents`, and `values` contains the rows. An energy above
    `pivot` becomes pivot × (energy / pivot) ** exponent, where the exponent is the product over the
    columns of the smallest exponent of the groups that contain the row.
    """
    if groups is None:
        return energy
    exponents = np.ones(len(values))
    for index in np.unique(groups[:, 0]):
        low, high, exponent = groups[groups[:, 0] == index, 1:].T
        column = values[:, int(index), None]
        exponents *= np.where((column >= low) & (column <= high), exponent, 1).min(1)
    return np.minimum(energy, pivot * (energy / pivot) ** exponents)


def _list_intervals(column: np.ndarray, median: float | None) -> Iterator[tuple[float, float]]:
    """Yields the inclusive (low, high) bounds of each group of values in `column`.

    If `median` is None, the column is categorical, and each category is a group. Otherwise, each
    group is a tail below or above `median`, with one of the sizes in `_GROUP_SIZES`.
    """
    if median is None:
        yield from ((code, code) for code in np.unique(column[column >= 0]))
        return
    lower_tail, upper_tail = np.sort(column[column < median]), np.sort(column[column > median])
    for tail, is_upper in ((lower_tail, False), (upper_tail[::-1], True)):
        for bound in np.unique(tail.take(_GROUP_SIZES - 1, mode="clip")) if len(tail) else ():
            yield (bound, np.inf) if is_upper else (-np.inf, bound)
