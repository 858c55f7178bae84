"""Defines the task that trains a denoiser on tiles of images or signals."""

import dataclasses
import zlib
from typing import NamedTuple

import numpy as np

from dae_jax.config import as_tuple
from dae_jax.errors import DaeError
from dae_jax.io.rows import Rows, make_fixed_permutation
from dae_jax.model.architectures import Params
from dae_jax.model.restoration import MIN_NOISE_LEVEL, FromClean
from dae_jax.presets import restoration as preset
from dae_jax.presets.resolved import ResolvedConfig
from dae_jax.signals import noise_estimation
from dae_jax.signals.collection import SignalCollection, match_targets, open_collection
from dae_jax.signals.normalization import IntensityNormalizer
from dae_jax.signals.preprocessor import SignalPreprocessor
from dae_jax.signals.tiles import Tiles, extract_tiles
from dae_jax.tasks.base import TrainingTask
from dae_jax.tasks.restoration import evaluation
from dae_jax.tasks.state import ModelState, SignalModel
from dae_jax.training.batches import BatchSource, Sources
from dae_jax.training.state import ResultRow

# A model for a range of noise levels is evaluated at this fraction of the data's std.
_EVALUATION_NOISE_FRACTION = 0.4
_TEST_TILE_COUNT = 128
_NORMALIZER_SAMPLE_SIZE = 2**23
# An untrained network is the identity, whose error equals the input's up to rounding.
_MAX_ERROR_RATIO = 1.001


class RestorationData(NamedTuple):
    """The training data of a denoiser.

    Attributes:
        collection: The input images or signals.
        tiles: The tiles of `collection`, with any targets as additional channels.
        normalizer: The normalizer fitted to `tiles`, with the estimated noise of noisy data.
        supervision: "clean", "pairs" or "noisy".
    """

    collection: SignalCollection
    tiles: Tiles
    normalizer: IntensityNormalizer
    supervision: str


class RestorationTask(TrainingTask[RestorationData]):
    """Trains a U-Net on clean examples, on pairs, or on noisy data alone."""

    def prepare_data(self) -> RestorationData:
        """Extracts tiles from `request.data`, and estimates the noise level of noisy data.

        Returns:
            The tiles and their normalizer.

        Raises:
            DaeError: If the request has `members`.
        """
        config, targets = self.request.config, self.request.targets
        if self.request.members:
            raise DaeError("members has no effect on denoising images or signals: sweep by lists.")
        preset.validate_config(config, has_targets=targets is not None)
        supervision = "pairs" if targets is not None else "noisy" if config.noisy else "clean"
        inputs = open_collection(self.request.data, config)
        if targets is not None:
            targets = match_targets(inputs, open_collection(targets, config, inputs))
        tiles = extract_tiles(inputs, targets, supervision != "clean")
        sample = _sample_tiles(tiles, max(1, _NORMALIZER_SAMPLE_SIZE // tiles.train[0].size))
        normalizer = IntensityNormalizer.fit(np.split(sample, 2, -1)[1] if targets else sample)
        if config.noisy:
            sigma = next(iter(as_tuple(config.sigma)), None)
            column_names = [column.name for column in inputs.columns]
            normalizer = noise_estimation.fit_noise_model(normalizer, tiles, sigma, column_names)
        return RestorationData(inputs, tiles, normalizer, supervision)

    def build_specs(self) -> ResolvedConfig:
        """Returns the training specification for `request.config` and the denoiser's preset."""
        _, tiles, normalizer, supervision = self.data
        defaults = next(iter(self.request.resume_context.layer_defaults or ()), {})
        return preset.resolve_config(self.request.config, supervision, tiles, normalizer, defaults)

    def get_sources(self) -> tuple[Sources, None]:
        """Returns batch sources of normalised tiles for training, and None for fine-tuning."""
        normalizer, tiles = self.data.normalizer, self.data.tiles

        def normalize_rows(rows: np.ndarray) -> np.ndarray:
            return normalizer.apply(rows.reshape(-1, len(normalizer.offset))).reshape(rows.shape)

        def make_source(array: np.ndarray) -> BatchSource:
            return BatchSource(Rows(array, np.arange(len(array)), normalize_rows))

        valid_source = make_source(tiles.valid) if len(tiles.valid) else None
        return Sources(make_source(tiles.train), valid_source), None

    def build_model(self, row: ResultRow, params: Params) -> SignalModel:
        """Returns a denoiser with the trained `params` and the hyperparameter values in `row`."""
        (collection, tiles, normalizer, supervision), resolved_config = self.data, self.resolved
        swept_values = {name: row[name] for name in ("seed", "lam", "learning_rate")}
        if supervision == "clean" and resolved_config.config.sigma:
            swept_values["sigma"] = row["noise"]
        objective = resolved_config.spec.layers[0].objective
        is_blind = isinstance(objective, FromClean) and objective.normalizes_noise_level
        is_clipped, columns = bool(tiles.data_range) and supervision == "clean", collection.columns
        preprocessor = SignalPreprocessor(
            normalizer, tiles.data_range, is_clipped, columns, is_blind
        )
        settings = dataclasses.replace(resolved_config.config, seeds=1, **swept_values).to_dict()
        return ModelState(preprocessor, resolved_config.spec.stack, params, settings=settings)

    @property
    def evaluation_sigma(self) -> np.ndarray:
        """The standard deviation of the noise that is added to clean examples for evaluation.

        It is the median of the swept `sigma` values. If `sigma` is unset, it is
        `_EVALUATION_NOISE_FRACTION` times the standard deviation of the data.
        """
        noise_levels = sorted(as_tuple(self.resolved.config.sigma))
        default_level = _EVALUATION_NOISE_FRACTION * self.data.normalizer.scale
        return np.array(noise_levels[len(noise_levels) // 2] if noise_levels else default_level)

    def denoise_examples(self, model: SignalModel) -> list[evaluation.DenoisingExample]:
        """Returns the held-out frames before and after denoising by `model`."""
        tiles, supervision = self.data.tiles, self.data.supervision
        return evaluation.denoise_examples(model, tiles, supervision, self.evaluation_sigma)

    def evaluate_model(self, model: SignalModel) -> tuple[ResultRow, Params]:
        """Returns the image quality metrics of `model`, and its parameters."""
        examples = self.denoise_examples(model)
        metrics = evaluation.compute_metrics(examples, self.data.tiles.data_range)
        row: ResultRow = {"status": "ok"} | metrics
        if self.data.supervision == "noisy":
            row["estimated_rmse"] = evaluation.estimate_errors(model, self._test_tiles).output_rmse
        return row, model.params

    def get_rank(self, row: ResultRow) -> float:
        """Returns the RMSE in `row`, or its estimated RMSE if the data is noisy."""
        is_noisy = self.data.supervision == "noisy"
        return np.nan_to_num(row["estimated_rmse"]) if is_noisy else row["rmse"]

    def compute_data_id(self) -> str:
        """Returns a CRC-32 of the training tiles."""
        return f"{zlib.crc32(np.ascontiguousarray(self.data.tiles.train).data):08x}"

    def validate_best_model(self, model: SignalModel, row: ResultRow) -> ResultRow:
        """Returns the metrics that all runs share, after checking that `model` reduces the error.

        For noisy data without targets, the errors are estimated, and the result contains the
        input's RMSE as "noisy_estimated_rmse". Otherwise the errors are read from `row`, and the
        result is empty.

        Raises:
            DaeError: If the output's RMSE exceeds `_MAX_ERROR_RATIO` times the input's RMSE.
        """
        if self.data.supervision != "noisy":
            self._require_improvement(evaluation.RmsePair(row["noisy_rmse"], row["rmse"]))
            return {}
        errors = evaluation.estimate_errors(model, self._test_tiles)
        self._require_improvement(errors)
        if len(self.data.tiles.valid):
            # The held-out region of a single image may not represent the rest of the image, which
            # the user also denoises, so the training tiles are checked too.
            sample = _sample_tiles(self.data.tiles, _TEST_TILE_COUNT)
            self._require_improvement(evaluation.estimate_errors(model, sample))
        return {"noisy_estimated_rmse": errors.input_rmse}

    def explain_failure(self) -> str:
        """Returns a message with the probable cause of a training failure and its remedy."""
        normalizer, advice = self.data.normalizer, noise_estimation.SUPERVISED_ADVICE
        if self.data.supervision == "clean":
            return "Train for more epochs or on more data."
        if self.data.supervision == "pairs":
            return (
                "Train for more epochs or on more data, and check that each target is aligned with "
                "its input and in the same units."
            )
        if (noise_fraction := (normalizer.noise / normalizer.scale).min()) < MIN_NOISE_LEVEL:
            return (
                f"The noise is only {noise_fraction:.1%} of the data's standard deviation, which "
                f"is too weak to learn from noisy data alone. {advice}"
            )
        return (
            "Either training needs more epochs, or the noise is not independent and of the assumed "
            f"level. {advice}"
        )

    @property
    def _test_tiles(self) -> np.ndarray:
        tiles = self.data.tiles
        return tiles.valid if len(tiles.valid) else tiles.train[:_TEST_TILE_COUNT]

    def _require_improvement(self, errors: evaluation.RmsePair) -> None:
        if errors.output_rmse > _MAX_ERROR_RATIO * errors.input_rmse:
            metric = "estimated RMSE" if self.data.supervision == "noisy" else "RMSE"
            raise DaeError(
                f"Denoising would make the data worse: the {metric} is {errors.output_rmse:.4g} "
                f"for the output and {errors.input_rmse:.4g} for the input. "
                + self.explain_failure()
            )


def _sample_tiles(tiles: Tiles, max_count: int) -> np.ndarray:
    """Returns a fixed random sample of at most `max_count` of the training `tiles`."""
    return tiles.train[make_fixed_permutation(len(tiles.train))[:max_count]]
