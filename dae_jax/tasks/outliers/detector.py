"""The default outlier detector for tables: cross-fitted mixtures and their input scaling."""

import zlib
from typing import NamedTuple, Self

import numpy as np

from dae_jax.io.rows import Rows
from dae_jax.model.features import FeatureSpec
from dae_jax.preprocessing.preprocessor import MAX_SCALED_MAGNITUDE, UNSEEN_CATEGORY, Preprocessor
from dae_jax.tasks.outliers import folds
from dae_jax.tasks.outliers.conformal import FDR, CalibrationScores
from dae_jax.tasks.outliers.group_calibration import calibrate_energy, fit_group_exponents
from dae_jax.tasks.outliers.tails import Tails

_MAX_ROW_COUNT, _MAX_FEATURE_COUNT = 40_000, 2**24
# The input magnitude, in standard deviations, above which inputs grow logarithmically.
_LINEAR_RANGE = 4.0


class Detector(NamedTuple):
    """A fitted outlier detector.

    Its methods take [rows, columns] `values` from `Preprocessor.make_unclipped_rows`. A row's score
    is its energy under the mixtures, calibrated by `group_exponents`, plus penalties for novel
    categories and out-of-range numbers.

    Attributes:
        categories: The number of categories of each categorical column.
        offset: The value that is subtracted from each column.
        scale: The divisor of all centred numbers.
        is_recurring: For each one-hot feature, whether at least two training rows had it. Any other
            category is novel, in its one training row as well as in new rows.
        novelty_penalty: For each column, the penalty of a novel category. It is the quantile of the
            training energies at 1 minus the fraction of training rows whose category is novel.
        mixtures: The cross-fitted mixtures that `fit_folds` returned.
        column_order: The permutation of the columns that is applied to the mixtures' inputs.
        lower_limit: For each column, the standardised number below which a value is penalised.
        upper_limit: For each column, the standardised number above which a value is penalised.
        penalty_scale: The distance beyond `lower_limit` and `upper_limit` at which the quadratic
            penalty equals 1, as a [2, columns] array or a scalar.
        group_exponents: The calibration for rare but valid values, from `fit_group_exponents`.
        median_energy: The median energy of the training rows. `group_exponents` compresses higher
            energies towards this value.
    """

    categories: tuple[int, ...]
    offset: np.ndarray
    scale: float
    is_recurring: np.ndarray
    novelty_penalty: np.ndarray
    mixtures: folds.Mixtures = ()
    column_order: np.ndarray | None = None
    lower_limit: np.ndarray | float = -MAX_SCALED_MAGNITUDE
    upper_limit: np.ndarray | float = MAX_SCALED_MAGNITUDE
    penalty_scale: np.ndarray | float = 1.0
    group_exponents: np.ndarray | None = None
    median_energy: float = 1.0

    @classmethod
    def fit(
        cls, preprocessor: Preprocessor, rows: Rows, seed: int
    ) -> tuple[Self, CalibrationScores]:
        """Returns a detector fitted on a sample of `rows`, and that sample's calibration scores.

        `preprocessor` scales the rows, and `seed` initialises the clustering.
        """
        spec = FeatureSpec(len(preprocessor.offset), preprocessor.category_counts, gaps=True)
        sample = rows.sample_rows(min(_MAX_ROW_COUNT, _MAX_FEATURE_COUNT // spec.size))
        unclipped_rows = Rows(sample.source, sample.index, preprocessor.scale_without_clipping)
        values = np.vstack(list(unclipped_rows.iter_chunks()))
        offset, scale = np.zeros(spec.width), 1.0
        if has_shared_scale := preprocessor.scaling != "columns" and spec.numeric > 0:
            # Pixels keep their shared scale, because a pixel that is rarely nonzero would dominate
            # the score if it were standardised separately.
            clipped_values = preprocessor.clip_scaled_values(values)
            numeric_values = np.ma.masked_invalid(clipped_values[:, : spec.numeric])
            offset[: spec.numeric] = numeric_values.mean(0, float).filled(0)
            scale = float(np.sqrt(numeric_values.var(0, float).mean())) or 1.0
        is_recurring = spec.expand_values(values, np).sum(0) > 1
        detector = cls(spec.categories, offset, scale, is_recurring, np.zeros(spec.width))
        inputs, is_novel = detector._encode_values(values)
        column_order = _sort_columns(spec, inputs)
        mixtures = folds.fit_folds(spec, inputs[:, column_order], has_shared_scale, seed)
        energy = folds.compute_energy(spec, mixtures, inputs[:, column_order])
        detector = detector._replace(mixtures=mixtures, column_order=column_order)
        detector = detector._fit_adjustments(values, is_novel, energy)
        return detector, CalibrationScores.fit(detector._adjust_energy(values, is_novel, energy))

    def compute_scores(self, values: np.ndarray) -> np.ndarray:
        """Returns the outlier score of each row of `values`."""
        inputs, is_novel = self._encode_values(values)
        energy = folds.compute_energy(self._spec, self.mixtures, inputs[:, self._order])
        return self._adjust_energy(values, is_novel, energy)

    def compute_attributions(self, values: np.ndarray) -> np.ndarray:
        """Returns the attribution of each of the [rows, columns] `values` to its row's score.

        An attribution is the approximate decrease in the score if that value alone is replaced.
        """
        inputs, is_novel = self._encode_values(values)
        attributions = folds.compute_attributions(self._spec, self.mixtures, inputs[:, self._order])
        return attributions[:, self._order.argsort()] + self._compute_penalties(values, is_novel)

    def compute_expected_values(self, values: np.ndarray) -> np.ndarray:
        """Returns the expected value of each of `values`, given the other values of its row.

        In each row, the value with the largest attribution is treated as missing.
        """
        inputs, numeric_count = self._encode_values(values)[0], self._spec.numeric
        mask = self.compute_attributions(values).argmax(1)[:, None] == self._order
        inputs = inputs[:, self._order]
        expected_values = folds.compute_expected_values(self._spec, self.mixtures, inputs, mask)
        expected_values = expected_values[:, self._order.argsort()].astype(float)
        numeric_values = (expected_values[:, :numeric_count] / _LINEAR_RANGE).clip(-20, 20)
        expected_values[:, :numeric_count] = _LINEAR_RANGE * np.sinh(numeric_values) * self.scale
        return expected_values + self.offset

    @property
    def _spec(self) -> FeatureSpec:
        return FeatureSpec(len(self.offset) - len(self.categories), self.categories, gaps=True)

    @property
    def _order(self) -> np.ndarray:
        return np.arange(len(self.offset)) if self.column_order is None else self.column_order

    def _fit_adjustments(
        self, values: np.ndarray, is_novel: np.ndarray, energy: np.ndarray
    ) -> Self:
        """Returns a copy of the detector with fitted limits, penalties and group exponents.

        `values` contains the training rows, `is_novel` is the mask of their novel categories, and
        `energy` is each row's out-of-fold energy.
        """
        numeric_count, scaled_values = self._spec.numeric, self._standardize_values(values)
        tails = Tails.fit(scaled_values[:, :numeric_count])
        distances = np.full((2, scaled_values.shape[1]), np.inf)
        distances[:, :numeric_count] = tails.compute_max_distances()
        medians = np.pad(tails.median, (0, len(self.categories)))
        lower_limit, upper_limit = medians - distances[0], medians + distances[1]
        # At twice the limit's distance from the median, the penalty alone makes a row an outlier.
        outlier_score = CalibrationScores(np.sort(energy)).invert_tail(np.array(FDR / len(energy)))
        is_outlier = is_novel | (scaled_values < lower_limit) | (scaled_values > upper_limit)
        inlier_values = np.where(is_outlier, np.nan, scaled_values)
        median_energy = float(np.median(energy))
        return self._replace(
            novelty_penalty=np.quantile(energy, 1 - is_novel.mean(0)),
            lower_limit=lower_limit,
            upper_limit=upper_limit,
            penalty_scale=distances / np.sqrt(outlier_score),
            group_exponents=fit_group_exponents(inlier_values, tails.median, energy, median_energy),
            median_energy=median_energy,
        )

    def _adjust_energy(
        self, values: np.ndarray, is_novel: np.ndarray, energy: np.ndarray
    ) -> np.ndarray:
        """Returns each row's score: its `energy` after group calibration, plus its penalties.

        `values` contains the rows, and `is_novel` is the mask of their novel categories.
        """
        scaled_values = self._standardize_values(values)
        energy = calibrate_energy(self.group_exponents, scaled_values, energy, self.median_energy)
        return energy + self._compute_penalties(values, is_novel).sum(1)

    def _compute_penalties(self, values: np.ndarray, is_novel: np.ndarray) -> np.ndarray:
        """Returns the [rows, columns] penalties of `values`.

        A number is penalised if it is below `lower_limit` or above `upper_limit`. A category is
        penalised where the mask `is_novel` is true.
        """
        numeric_count, scaled_values = self._spec.numeric, self._standardize_values(values)
        excess = np.fmax([self.lower_limit - scaled_values, scaled_values - self.upper_limit], 0)
        penalty_scale = np.broadcast_to(self.penalty_scale, (2, scaled_values.shape[1]))[:, None]
        penalties = np.square((excess / penalty_scale).sum(0).clip(max=1e15))
        penalties[:, numeric_count:] = (is_novel * self.novelty_penalty)[:, numeric_count:]
        return penalties

    def _standardize_values(self, values: np.ndarray) -> np.ndarray:
        """Returns `values` with numbers centred and scaled, and categories unchanged."""
        scaled_values = values - self.offset
        scaled_values[:, : self._spec.numeric] /= self.scale
        return scaled_values

    def _encode_values(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the mixtures' inputs for `values`, and the mask of novel categories.

        Numbers are standardised and compressed by arcsinh. Novel categories become NaN.
        """
        numeric_count, inputs = self._spec.numeric, values - self.offset
        numbers, codes = inputs[:, :numeric_count], inputs[:, numeric_count:]
        numbers[:] = _LINEAR_RANGE * np.arcsinh(numbers / (_LINEAR_RANGE * self.scale))
        start_indices = np.cumsum([numeric_count, *self.categories])
        is_novel = np.zeros_like(inputs, bool)
        is_recurring = self.is_recurring[start_indices[:-1] + np.nan_to_num(codes).astype(int)]
        is_novel[:, numeric_count:] = (codes == UNSEEN_CATEGORY) | ((codes >= 0) & ~is_recurring)
        return np.where(is_novel, np.nan, inputs).astype(np.float32), is_novel


def _sort_columns(spec: FeatureSpec, inputs: np.ndarray) -> np.ndarray:
    """Returns a permutation of the columns of `inputs` that depends only on their contents.

    The numeric columns of `spec` come first, and then the categorical columns by category count.
    Ties are ordered by a checksum of the column's values.
    """
    # Folds and clusters depend on the column order, so the columns are sorted to make the scores
    # independent of their order in the user's table.
    checksums = [zlib.crc32(column.tobytes()) for column in inputs.T]
    return np.lexsort([checksums, [0] * spec.numeric + list(spec.categories)])
