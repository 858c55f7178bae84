"""Defines `Model`, the trained model class, whose methods delegate to the task packages."""

import dataclasses
from typing import Any, Self

import numpy as np
import pandas as pd

from dae_jax.errors import DaeError
from dae_jax.signals.normalization import IntensityNormalizer
from dae_jax.tasks.functional_model import FunctionalModel
from dae_jax.tasks.imputation import inference as imputation
from dae_jax.tasks.outliers import inference as outliers
from dae_jax.tasks.outliers.conformal import FDR
from dae_jax.tasks.prediction import inference as prediction
from dae_jax.tasks.representation import inference as representation
from dae_jax.tasks.restoration import inference as restoration


class Model(FunctionalModel):
    """A trained model. Its methods take arrays, sparse matrices or tables, and work in chunks.

    Codes and predictions use the fine-tuned encoders, if there are any. Reconstructions use the
    first pretrained layer, which is the only one trained to reproduce the input. A model from
    `fit_detector` only scores, and one for images or signals of any size only denoises.

    Attributes:
        preprocessor: Maps a user's data to the first layer's inputs, and back.
        layers: The stack of layers.
        params: A dict with the pretrained parameters under `layers`, any fine-tuned encoders under
            `tuned`, and the output layer under `head` if there were labels. The other networks of
            an ensemble are under `others`; only the first network computes codes.
        label_encoder: Maps labels to the head's targets, and back.
        settings: Every setting of the selected run.
        input_statistics: Statistics of the training rows, for the distribution-shift check.
        detector: The outlier detector, which computes the scores if it is not None.
        calibration_scores: The outlier scores of held-out rows, from which p-values are computed.
        marginals: The table model's training distribution of each column, for `denoise`.
    """

    @property
    def units(self) -> IntensityNormalizer:
        """The intensity normalizer of an image or signal denoiser.

        Its attribute `noise` is the estimated noise standard deviation of each channel.

        Raises:
            DaeError: If the model was not trained on images or signals.
        """
        if not self.is_restoration:
            raise DaeError("Only a model that denoises images or signals has units.")
        return self.preprocessor.normalizer

    def unchecked(self) -> Self:
        """Disables the distribution-shift check.

        Returns:
            A copy of the model that accepts out-of-distribution rows.
        """
        return dataclasses.replace(self, input_statistics=None)

    def encode(self, x: Any, all_layers: bool = False) -> np.ndarray:
        """Computes the code of each row of `x`.

        Args:
            x: Rows in their original units. The columns of a table are matched by name.
            all_layers: Whether to concatenate every layer's code, in place of the top layer's.

        Returns:
            A [rows, units] array of float32.

        Raises:
            DaeError: If the model has no network for rows, or `x` is out of distribution.
        """
        return representation.encode_rows(self, x, all_layers)

    def decode(self, code: Any) -> Any:
        """Decodes `code` into rows.

        Args:
            code: A [rows, units] array of the top layer's codes.

        Returns:
            The rows in their original units; a frame if the model was trained on a table.

        Raises:
            DaeError: If the model is fine-tuned or a ladder network, or the column count of `code`
                differs from the top layer's unit count.
        """
        return representation.decode_codes(self, code)

    def denoise(self, x: Any, layout: str | None = None) -> Any:
        """Removes noise from `x`. The table model replaces only the erroneous values.

        Args:
            x: The noisy rows. A denoiser of images or signals instead takes an array, a list of
                arrays of any sizes, or a table whose columns are the channels of a signal.
            layout: For images and signals: "image", "images", "signal" or "signals", if the shape
                of `x` is ambiguous.

        Returns:
            The denoised data, in the shape and the units of `x`.

        Raises:
            DaeError: If the model is a detector, or `x` is out of distribution.
        """
        if self.is_restoration:
            return restoration.denoise_data(self, x, layout)
        if layout:
            raise DaeError("layout has no effect on this model, which takes whole rows: drop it.")
        return imputation.denoise_rows(self, x)

    def impute(self, x: Any) -> Any:
        """Imputes the missing values of `x`.

        Args:
            x: Rows whose missing values are NaN, null or masked.

        Returns:
            A copy with the same container and dtypes, in which observed values are unchanged.

        Raises:
            DaeError: If the model has no network for rows, or `x` is out of distribution.

        Warns:
            GapsWarning: If missing values remain in columns that are not imputed.
        """
        return imputation.impute_rows(self, x)

    def sample(self, x: Any, draws: int, seed: int = 0) -> list[Any]:
        """Draws completed copies of `x` for multiple imputation.

        Args:
            x: Rows whose missing values are NaN, null or masked.
            draws: The number of copies. The networks of an ensemble are used in round-robin order.
            seed: The random seed.

        Returns:
            Copies of `x` in which each row's missing values are drawn jointly. Analyse each copy,
            and combine the results with `dae_jax.pool`.

        Raises:
            DaeError: If `draws` is below 1, or the model is not a table model.
        """
        if draws < 1:
            raise DaeError(f"draws must be at least 1, not {draws}.")
        return [
            imputation.sample_completion(self, x, index, np.random.default_rng([seed, index]))
            for index in range(draws)
        ]

    def score(self, x: Any) -> np.ndarray:
        """Computes the outlier score of each row of `x`.

        The score comes from `detector`. If the model has no detector, the score is the squared
        reconstruction error of the row.

        Args:
            x: Rows in their original units. The columns of a table are matched by name.

        Returns:
            One score for each row. Outliers score high.

        Raises:
            DaeError: If the model only denoises images or signals, or `x` lacks a column.
        """
        return outliers.create_scorer(self, x).scores

    def p_values(self, x: Any) -> np.ndarray:
        """Computes the p-value of the score of each row.

        Args:
            x: Rows in their original units. The columns of a table are matched by name.

        Returns:
            For each row, the probability that an inlier has at least the same score.

        Raises:
            DaeError: If the model has no calibration scores.
        """
        return outliers.get_calibration_scores(self).compute_p_values(self.score(x))

    def explain(self, x: Any, fdr: float = FDR, cells: bool = False) -> pd.DataFrame:
        """Finds the outliers, and the column that contributes most to each score.

        Args:
            x: Rows in their original units. The columns of a table are matched by name.
            fdr: The false discovery rate among the rows that are marked as outliers.
            cells: Whether to add two columns for each input column NAME: `NAME_share` is its
                contribution to the score, and `NAME_expected` is its expected value.

        Returns:
            A frame with the columns `score`, `p_value`, `outlier` and `reason`.

        Raises:
            DaeError: If `fdr` is not between 0 and 1, or `x` lacks a column.
        """
        return outliers.explain_rows(self, x, fdr, cells)

    def score_map(self, x: Any) -> np.ndarray:
        """Computes the contribution of each pixel to its image's score.

        Args:
            x: An array of images.

        Returns:
            An array of float32 in the shape of `x`.

        Raises:
            DaeError: If the model was trained on a table.
        """
        return outliers.compute_score_map(self, x)

    def predict_proba(self, x: Any) -> np.ndarray:
        """Computes class probabilities.

        Args:
            x: Rows in their original units. The columns of a table are matched by name.

        Returns:
            A [rows, classes] array, in the order of `classes`.

        Raises:
            DaeError: If the model has no classes, or `x` is out of distribution.
        """
        return prediction.predict_probabilities(self, x)

    def predict(self, x: Any) -> np.ndarray:
        """Predicts the label of each row.

        Args:
            x: Rows in their original units. The columns of a table are matched by name.

        Returns:
            Class labels with their training values, or numbers in their original units.

        Raises:
            DaeError: If the model has no labels, or `x` is out of distribution.
        """
        return prediction.predict_labels(self, x)
