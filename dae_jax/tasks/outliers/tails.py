"""A model of the two tails of each numeric column, which separates rare values from errors."""

from typing import NamedTuple, Self

import numpy as np
from scipy import special

# The probability that a table from the fitted distribution has any value beyond its limits.
_LIMIT_LEVEL = 0.05
# The minimum distance of a limit from the median, in standard deviations. It is needed because a
# tail cannot be estimated from a side of the median that has few or no values.
_MIN_LIMIT = 4.0
# The distance from the mean, in standard deviations, that contains 95% of a normal distribution.
_NORMAL_RANGE = 2.0
# A value is a point mass if it occurs at least this many times (or in every row on its side of the
# median), and in at least half of the rows that are as far or farther out on that side.
_MIN_POINT_MASS_COUNT = 5


class Tails(NamedTuple):
    """Tukey's h distribution for the distance from the median, on each side of each column.

    A side is the set of values below, or above, a column's median. On each side, the distance is
    modelled as scale · t · exp(heaviness · t²), where t is the absolute value of a Student's t
    variable with `value_count` degrees of freedom. The model covers normal tails (heaviness 0) and
    power laws, and is wider for a side with few values. It is fitted from two quantiles, so errors
    in up to 2% of a side's values hardly affect it. Every array except `median` has the shape
    [2, columns], with the lower side first.

    Attributes:
        median: The median of each column.
        scale: The scale parameter.
        heaviness: The tail heaviness, which is half of the parameter h of Tukey's distribution.
        value_count: The number of training values on the side.
        point_mass: The distance of the outermost point mass, which is a frequently repeated value
            such as the 1 of a binary column. It is 0 if the side has no point mass.
        step: The smallest gap between distinct distances, which is one count in a column of counts.
    """

    median: np.ndarray
    scale: np.ndarray
    heaviness: np.ndarray
    value_count: np.ndarray
    point_mass: np.ndarray
    step: np.ndarray

    @classmethod
    def fit(cls, values: np.ndarray) -> Self:
        """Returns the tail model fitted to `values`.

        `values` is a [rows, columns] array of standardised numbers, with NaN for missing values.
        """
        median, parameters = np.zeros(values.shape[1]), np.zeros((5, 2, values.shape[1]))
        for index, column in enumerate(values.T):
            observed_values = column[~np.isnan(column)].astype(float)
            # The median is an observed value, so that the majority value of a discrete column has
            # distance 0.
            if len(observed_values):
                median[index] = np.quantile(observed_values, 0.5, method="lower")
            for side, sign in enumerate((-1, 1)):
                parameters[:, side, index] = _fit_side(sign * (observed_values - median[index]))
        return cls(median, *parameters)

    def compute_max_distances(self) -> np.ndarray:
        """Returns the [2, columns] distances from the median beyond which a value is an error.

        A training table drawn from the fitted distributions has a value beyond these limits with
        probability at most `_LIMIT_LEVEL`. Each limit is at least `_MIN_LIMIT`, and at least twice
        `point_mass`.
        """
        counts = self.value_count.clip(1)
        t_quantile = _compute_quantile(_LIMIT_LEVEL / (counts.size * counts), counts)
        factors = np.exp((self.heaviness * t_quantile**2).clip(max=30))
        return np.maximum(self.scale * t_quantile * factors, 2 * self.point_mass).clip(_MIN_LIMIT)

    def compute_probabilities(self, values: np.ndarray) -> np.ndarray:
        """Returns the tail probability of each of the [rows, columns] `values`.

        The tail probability is the modelled fraction of the values on the same side of the median
        that are at least as distant. It is 0 beyond `compute_max_distances()`, and 1 for NaN or for
        a distance of at most `point_mass`.
        """
        distances, probabilities = np.abs(values - self.median), np.ones(values.shape)
        sides = self._get_side_indices(values)
        is_in_tail = (distances > self.point_mass[sides]) & (self.value_count[sides] > 0)
        parameters = np.array([self.scale, self.heaviness, self.value_count, self.step])
        scale, heaviness, counts, step = (array[sides][is_in_tail] for array in parameters)
        z_scores = ((distances[is_in_tail] - step) / scale).clip(0, 1e100)
        t_statistic = z_scores * np.exp(-special.lambertw(2 * heaviness * z_scores**2).real / 2)
        probabilities[is_in_tail] = 2 * special.stdtr(counts, -t_statistic).clip(1e-30)
        return np.where(distances > self.compute_max_distances()[sides], 0, probabilities)

    def compute_weights(self, values: np.ndarray) -> np.ndarray:
        """Returns a weight for the squared error of each of the [rows, columns] `values`.

        If a value's distance from the median is between `_NORMAL_RANGE` and
        `compute_max_distances()`, its weight is (`_NORMAL_RANGE` / distance)², so that valid values
        in a long tail do not dominate the score. Every other weight is 1.
        """
        distances = np.abs(values - self.median)
        limits = self.compute_max_distances()[self._get_side_indices(values)]
        weights = np.square(_NORMAL_RANGE / distances.clip(_NORMAL_RANGE))
        return np.where(distances <= limits, weights, 1)

    def _get_side_indices(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return (values > self.median).astype(int), np.arange(values.shape[1])


def _compute_quantile(fraction: np.ndarray, degrees_of_freedom: np.ndarray | int) -> np.ndarray:
    """Returns the value that |t| exceeds with probability `fraction`.

    The variable t has Student's t distribution with `degrees_of_freedom`.
    """
    return -special.stdtrit(degrees_of_freedom, fraction / 2)


def _fit_side(distances: np.ndarray) -> tuple[float, float, int, float, float]:
    """Returns the `Tails` parameters of one side of a column, fitted to `distances`.

    `distances` contains signed distances from the median, of which only the positive ones are used.
    The result is (scale, heaviness, value_count, point_mass, step).
    """
    unique_distances, counts = np.unique(distances[distances > 0], return_counts=True)
    if not (value_count := int(counts.sum())):
        return 0.0, 0.0, 0, 0.0, 0.0
    step = np.diff(unique_distances, prepend=0).min()
    unique_distances, counts = unique_distances[::-1], counts[::-1]
    cumulative_counts = counts.cumsum()
    ranks = np.array([value_count // 3, min(max(4, value_count // 50), value_count // 10)])
    # Tied distances are spread evenly over the interval of width `step` below them, because ties
    # would otherwise make a heavy tail appear light.
    tie_indices = np.searchsorted(cumulative_counts, ranks, side="right")
    tie_fractions = (cumulative_counts[tie_indices] - ranks - 0.5) / counts[tie_indices]
    quantiles = unique_distances[tie_indices] - step * (1 - tie_fractions)
    t_quantiles = _compute_quantile((ranks + 0.5) / value_count, value_count)
    log_scales = np.log(quantiles / t_quantiles)
    heaviness = max(0.0, np.diff(log_scales)[0] / np.diff(t_quantiles**2)[0]) if ranks[0] else 0.0
    is_frequent = counts >= min(_MIN_POINT_MASS_COUNT, value_count)
    point_mass = unique_distances[is_frequent & (2 * counts >= cumulative_counts)].max(initial=0)
    # A side with few values, as in a continuous column that is mostly 0, underestimates the
    # heaviness, so 1 / `value_count` is added unless the side has a point mass.
    heaviness += 0 if point_mass else 1 / value_count
    scale = np.exp(log_scales[1] - heaviness * t_quantiles[1] ** 2)
    return scale, heaviness, value_count, point_mass, step
