"""Implements `denoise` for the table model: detects erroneous values, and imputes only those."""

from typing import Any

import numpy as np

from dae_jax.io.rows import Rows
from dae_jax.model import conditionals
from dae_jax.preprocessing.preprocessor import UNSEEN_CATEGORY
from dae_jax.tasks import forward
from dae_jax.tasks.imputation.decimal_shifts import RoundNumbers
from dae_jax.tasks.imputation.marginals import Marginals, compute_knot_spacing
from dae_jax.tasks.imputation.misspellings import correct_categories
from dae_jax.tasks.state import RowModel

# A value is an error if its probability given the rest of its row, divided by its frequency in its
# column, is below this ratio. By Markov's inequality, a calibrated network then replaces at most
# this fraction of correct values, however rare they are. In practice it replaces about a tenth of
# this fraction.
_MAX_LIKELIHOOD_RATIO = 0.001
# Gross errors mostly lie in the tails. If a value's tail probability is below `_TAIL_FRACTION`,
# `_MAX_LIKELIHOOD_RATIO` is multiplied by `_TAIL_FRACTION` / tail probability.
_TAIL_FRACTION = 0.2
# A number whose final digit is zero is also an error if, given the rest of its row, a decimal shift
# of number / 10 is `_MIN_SHIFT_RATIO` times as likely as the number itself. By Markov's inequality,
# this test replaces at most 1 / `_MIN_SHIFT_RATIO` of the correct values.
_MIN_SHIFT_RATIO = 500
_MAX_ROW_COUNT, _MAX_VALUE_COUNT = 40_000, 2**22


def is_applicable(model: RowModel) -> bool:
    """Returns whether `model` predicts a conditional distribution for each value of a row."""
    has_distributions = bool(model.layers) and conditionals.is_applicable(model.layers[0])
    return has_distributions and not model.preprocessor.has_projection


def fit_marginals(model: RowModel, rows: Rows) -> Marginals:
    """Returns the distribution of each input column of `model`, fitted on a sample of `rows`.

    `rows` contains the preprocessed training rows.
    """
    sample = rows.sample_rows(min(_MAX_ROW_COUNT, _MAX_VALUE_COUNT // rows.width))
    values = Rows(sample.source, sample.index, model.preprocessor.scale_without_clipping)
    marginals = Marginals.fit(model.layers[0], sample.take(), values.take())
    return marginals._replace(round_numbers=RoundNumbers.fit(_read_numeric_values(model, sample)))


def correct_values(model: RowModel, x: Any, rows: Rows) -> np.ndarray:
    """Computes replacements for the erroneous and the missing values of `x`.

    Args:
        model: A model for which `is_applicable` is true.
        x: The rows, as the caller supplied them.
        rows: The same rows, preprocessed.

    Returns:
        A [rows, columns] array in the original units, with NaN for each value that is not replaced.
    """
    preprocessor, layer = model.preprocessor, model.layers[0]
    marginals = model.marginals
    assert marginals is not None
    numeric_count = layer.features.numeric
    original_inputs, values = rows.take(), preprocessor.make_unclipped_rows(x).take()
    inputs, is_unseen = original_inputs.copy(), np.zeros(original_inputs.shape, bool)
    category_counts = marginals.split_counts(layer)
    for i, series in preprocessor.select_categorical_series(x).items():
        column = preprocessor.input_columns[i]
        codes = correct_categories(column, series, values[:, i], category_counts[i])
        is_unseen[:, i] = codes == UNSEEN_CATEGORY
        inputs[:, i] = np.where(is_unseen[:, i], np.nan, codes)
    # A column that was constant in training has no scale by which to assess another value.
    numbers = np.where(preprocessor.low < preprocessor.high, values[:, :numeric_count], np.nan)
    tail_probabilities = np.ones(inputs.shape)
    tail_probabilities[:, :numeric_count] = marginals.tails.compute_probabilities(numbers)
    error_mask = _find_errors(model, inputs, tail_probabilities, _read_numeric_values(model, rows))
    inputs[error_mask] = np.nan
    if (is_incomplete := np.isnan(inputs).any(1)).any():
        incomplete_rows = inputs[is_incomplete]
        imputed_rows = model.apply(forward.reconstruct_values, Rows.from_array(incomplete_rows))
        inputs[is_incomplete] = np.where(np.isnan(incomplete_rows), imputed_rows, incomplete_rows)
    is_changed = (inputs != original_inputs) | error_mask
    return np.where(~is_changed | is_unseen, np.nan, preprocessor.unscale_and_clip(inputs))


def _read_numeric_values(model: RowModel, rows: Rows) -> np.ndarray:
    """Returns the columns of `rows` that `model` treats as numeric, unscaled and as float64."""
    chunks = Rows(rows.source, rows.index, model.preprocessor.get_numeric_values).iter_chunks()
    return np.vstack([np.empty((0, model.layers[0].features.numeric)), *chunks])


def _find_errors(
    model: RowModel, inputs: np.ndarray, tail_probabilities: np.ndarray, raw_values: np.ndarray
) -> np.ndarray:
    """Returns a [rows, columns] mask that is true for the erroneous values of `inputs`.

    A value is erroneous if its entry in `tail_probabilities` is 0, if `model` finds it improbable
    given the rest of its row, or if it is a probable decimal shift. `raw_values` contains the
    numeric columns in original units.
    """
    marginals, is_out_of_range = model.marginals, tail_probabilities == 0
    assert marginals is not None
    counts, totals = marginals.count_inputs(model.layers[0], inputs)
    tail_factors = (tail_probabilities / _TAIL_FRACTION).clip(1e-30, 1)
    # The network overfits the rows of a value that is rare in training, so the value's probability
    # is smoothed. For a value with up to `MIN_COMMON_COUNT` training rows, the smoothing term alone
    # keeps the likelihood ratio above `_MAX_LIKELIHOOD_RATIO`.
    smoothing = counts / totals / np.square(1 + counts)
    min_probabilities = _MAX_LIKELIHOOD_RATIO / tail_factors * counts / totals
    shifted_inputs, min_shift_ratios = _propose_shifts(model, marginals, inputs, raw_values)

    def compute_probabilities(values: np.ndarray, conditions: np.ndarray) -> np.ndarray:
        stacked_inputs = np.hstack([values, conditions])
        return model.apply(forward.compute_value_probabilities, Rows.from_array(stacked_inputs))

    def find_low_probability_values(selection: Any, mask: np.ndarray) -> np.ndarray:
        conditions = np.where(mask, np.nan, inputs)[selection]
        probabilities = compute_probabilities(inputs[selection], conditions) + smoothing[selection]
        is_low_probability = probabilities < min_probabilities[selection]
        thresholds = probabilities * min_shift_ratios[selection]
        # No probability exceeds 1, so few rows need this second evaluation.
        if (is_candidate := (thresholds < 1).any(1)).any():
            candidates = shifted_inputs[selection][is_candidate]
            shift_probabilities = compute_probabilities(candidates, conditions[is_candidate])
            is_low_probability[is_candidate] |= shift_probabilities > thresholds[is_candidate]
        return is_low_probability

    error_mask = find_low_probability_values(slice(None), is_out_of_range) | is_out_of_range
    # An unmasked error also lowers the probabilities of the values that depend on it.
    if (is_ambiguous := (error_mask & ~is_out_of_range).sum(1) > 1).any():
        is_confirmed = find_low_probability_values(is_ambiguous, error_mask)
        error_mask[is_ambiguous] &= is_confirmed | is_out_of_range[is_ambiguous]
    return error_mask


def _propose_shifts(
    model: RowModel, marginals: Marginals, inputs: np.ndarray, raw_values: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns `inputs` with each number divided by ten, and a threshold for each value.

    The division is applied to `raw_values`, the numeric columns in original units, and the quotient
    is scaled for `model`. A value is an error if the probability of its quotient exceeds its own
    probability times its threshold. The threshold is NaN unless `marginals.round_numbers` marks the
    value as a candidate and the quotient is within the training range.
    """
    shifted_inputs, min_ratios = inputs.copy(), np.full(inputs.shape, np.nan)
    if (round_numbers := marginals.round_numbers) is not None:
        preprocessor, layer, divided_values = model.preprocessor, model.layers[0], raw_values / 10
        numeric_slice = np.s_[:, : raw_values.shape[1]]
        shifted_inputs[numeric_slice] = (divided_values - preprocessor.offset) / preprocessor.scale
        # A probability divided by the knot spacing is a density. Multiplying a value by ten divides
        # its density by ten and always gives a final digit of zero, which only
        # `round_numbers.fraction` of the correct values have.
        shifted_spacing = compute_knot_spacing(layer, shifted_inputs[numeric_slice])
        ratios = shifted_spacing * 10 * round_numbers.fraction
        ratios *= _MIN_SHIFT_RATIO / compute_knot_spacing(layer, inputs[numeric_slice])
        is_in_range = (preprocessor.low <= divided_values) & (divided_values <= preprocessor.high)
        is_candidate = is_in_range & round_numbers.find_candidates(raw_values)
        min_ratios[numeric_slice] = np.where(is_candidate, ratios, np.nan)
    return shifted_inputs, min_ratios
