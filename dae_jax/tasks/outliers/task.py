"""Defines the task that fits an outlier detector, which has no network."""

import dataclasses

from dae_jax.config import DETECTOR_SETTINGS
from dae_jax.errors import DaeError
from dae_jax.io.dataset import Dataset, Split
from dae_jax.model.architectures import Params
from dae_jax.preprocessing.splits import PreparedData, prepare_splits
from dae_jax.presets.resolved import ResolvedConfig
from dae_jax.tasks.base import Task
from dae_jax.tasks.outliers.detector import Detector
from dae_jax.tasks.state import ModelState, RowModel
from dae_jax.training.specs import RunSpec
from dae_jax.training.state import ResultRow


class OutlierTask(Task[PreparedData]):
    """Fits mixtures of linear denoising autoencoders in closed form."""

    def prepare_data(self) -> PreparedData:
        """Preprocesses all rows, without labels.

        Returns:
            The prepared data, in which every row is in the training split.

        Raises:
            DaeError: If an option applies only to networks.
        """
        data, config = self.request.data, self.request.config
        if names := [
            name for name in config.list_changed_settings() if name not in DETECTOR_SETTINGS
        ]:
            raise DaeError(
                f"{names[0]} has no effect on a detector, which has no network: drop it."
            )
        dataset = Dataset(Split(data.train.x if isinstance(data, Dataset) else data))
        return prepare_splits(dataset, dataclasses.replace(config, valid_size=0))

    def build_specs(self) -> ResolvedConfig:
        """Returns a specification without layers."""
        return ResolvedConfig(RunSpec((), (), 1, None), (self.request.config,))

    def build_model(self, row: ResultRow, params: Params) -> RowModel:
        """Returns a model with `params` and no layers; `row` is unused."""
        return ModelState(self.data.preprocessor, (), params, None, self.request.config.to_dict())

    def finalize_model(self, model: RowModel) -> RowModel:
        """Returns `model` with the fitted detector and its calibration scores."""
        seed = self.request.config.seed
        detector, scores = Detector.fit(model.preprocessor, self.data.train.rows, seed)
        return dataclasses.replace(model, detector=detector, calibration_scores=scores)
