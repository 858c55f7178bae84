"""Defines the unsupervised training task, which is the base class of the other row tasks."""

import dataclasses
import functools
import zlib
from concurrent.futures import Executor
from typing import Any

import numpy as np

from dae_jax.io.dataset import Dataset, Split
from dae_jax.io.rows import Rows
from dae_jax.model import conditionals
from dae_jax.model.architectures import Params
from dae_jax.model.binned import Tabular
from dae_jax.preprocessing.splits import PreparedData, prepare_splits
from dae_jax.presets.components import requires_unit_range
from dae_jax.presets.data_summary import DataSummary
from dae_jax.presets.resolve import resolve_config
from dae_jax.presets.resolved import ResolvedConfig
from dae_jax.presets.selection import select_architecture
from dae_jax.tasks.base import TrainingTask
from dae_jax.tasks.imputation import correction
from dae_jax.tasks.outliers.conformal import CalibrationScores
from dae_jax.tasks.outliers.detector import Detector
from dae_jax.tasks.outliers.inference import Scorer
from dae_jax.tasks.prediction import heads
from dae_jax.tasks.representation.calibration import InputCalibrator
from dae_jax.tasks.representation.corrupted_rows import corrupt_split
from dae_jax.tasks.representation.evaluation import Evaluator
from dae_jax.tasks.state import ModelState, RowModel
from dae_jax.training.batches import BatchSource, Sources
from dae_jax.training.state import ResultRow

_CALIBRATION_ROW_COUNT = 2000


class RepresentationTask(TrainingTask[PreparedData]):
    """Pretrains layers, and fits a probe on their code if there are labels.

    Attributes:
        architecture: The name of the first layer's architecture.
        evaluation_spec: The settings with which runs are evaluated and selected.
    """

    def prepare_data(self) -> PreparedData:
        """Returns the preprocessed splits of `request.data`, and sets `architecture`."""
        data, config, context = self.request.data, self.request.config, self.request.resume_context
        dataset = data if isinstance(data, Dataset) else Dataset(Split(data))
        label_kind = config.label_kind or (None if dataset.train.y is None else context.label_kind)
        config = dataclasses.replace(config, label_kind=label_kind)
        arguments = requires_unit_range(config), context.infer_columns, context.fit_preprocessor
        # The groups of a sweep cannot differ in any other setting that `prepare_splits` reads.
        key = *arguments, config.scaling, config.power, config.components, label_kind
        cache = self.request.sweep_context.prepared_data if self.request.sweep_context else {}
        if key not in cache:
            cache.clear()
            cache[key] = prepare_splits(dataset, config, *arguments)
        inputs = cache[key]
        stored_defaults = context.layer_defaults[0] if context.layer_defaults else {}
        self._summarize_data = functools.lru_cache(1)(DataSummary.from_inputs)
        summary = self._summarize_data(inputs)
        self.architecture = select_architecture(config, summary, stored_defaults)
        return inputs

    def build_specs(self) -> ResolvedConfig:
        """Returns the training specification for `request.config`, and sets `evaluation_spec`."""
        # A subclass may have changed the splits; otherwise the summary is cached.
        request, summary = self.request, self._summarize_data(self.data)
        if init := request.sweep_context and request.sweep_context.init:
            summary = dataclasses.replace(summary, initial_layers=init.layers)
        resolved_config, self.evaluation_spec = resolve_config(
            request.config, summary, self.architecture, request.members,
            request.resume_context.layer_defaults,
        )  # fmt: skip
        return resolved_config

    @property
    def evaluation_protocol(self) -> dict[str, Any]:
        """The options that test any other model of this data on the same corrupted inputs."""
        return dict(self.evaluation_spec.protocol)

    @property
    def protocol_columns(self) -> ResultRow:
        """The result columns that name the primary corruption and noise level of the evaluation."""
        condition = self.evaluation_spec.conditions[0]
        return {"eval_corruption": condition.name, "eval_noise": condition.level}

    @functools.cached_property
    def evaluator(self) -> Evaluator:
        """The evaluator, which measures every run on the same rows and corruption."""
        return Evaluator(self.data, self.resolved.spec.layers[0].objective, self.evaluation_spec)

    def get_sources(self) -> tuple[Sources, Sources | None]:
        """Returns the unlabelled batch sources for pretraining, and None for fine-tuning."""
        train_split, valid_split = self.data.train, self.data.valid
        return Sources(
            BatchSource(train_split.rows), BatchSource(valid_split.rows) if valid_split else None
        ), None

    def submit_background_work(self, executor: Executor) -> None:
        """Submits to `executor` the work that does not depend on the trained parameters.

        The work fits the input statistics, compiles the evaluation and fits the outlier detector.
        """
        spec = self.resolved.spec
        executor.submit(
            self._calibrator.fit_ranges, spec.layers[0].apply_overrides(spec.members[0]).noise
        )
        if not spec.finetuning:
            executor.submit(self.evaluator.compile_diagnostics, spec.stack)
        executor.submit(lambda: self._fitted_detector)

    def build_model(self, row: ResultRow, params: Params) -> RowModel:
        """Returns a model with the trained `params` and the hyperparameter values in `row`.

        The model's input handling is calibrated for the noise level of the run.
        """
        spec, settings = self.resolved.spec, self.resolved.get_run_config(row).to_dict()
        if spec.joint and not self.data.get_labelled_split("valid"):
            # If these settings were passed back as options to retrain the model, the ladder network
            # would hold out validation labels, which this run did not do.
            settings |= {"calibrate": None, "select_on": None}
        model = ModelState(
            self.data.preprocessor, spec.stack, params, self.data.label_encoder, settings
        )
        noise_level = spec.layers[0].overrides.get("noise", row["noise"])
        return self._calibrator.calibrate_model(model, noise_level)

    def evaluate_model(self, model: RowModel) -> tuple[ResultRow, Params]:
        """Returns the metrics of `model`, and its parameters including any fitted probe."""
        spec, valid_split = self.evaluation_spec, self.data.get_labelled_split("valid")
        tuned_models: list[RowModel] = []
        if model.label_encoder is not None:
            is_tuned = spec.tunes_penalty and self.data.get_labelled_split("test")
            conditions = spec.conditions if is_tuned else ()
            splits = (corrupt_split(self.data, "valid", condition) for condition in conditions)
            model, *tuned_models = heads.fit_head(
                model, self.data, spec.select_on, list(filter(None, splits))
            )
            model = heads.calibrate_head(model, valid_split) if spec.calibrate else model
        row = self.evaluator.evaluate_model(model, tuned_models)
        if heads.has_kernel_head(model) and valid_split:
            # With few labels, the head is refitted on the validation labels too, after evaluation.
            model = heads.fit_kernel_heads(model, self.data.merge_labelled_splits())
            row |= self.evaluator.evaluate_test_rows(model)
        return row | self.protocol_columns, model.params

    def validate_best_model(self, model: RowModel, row: ResultRow) -> ResultRow:
        """Returns `protocol_columns`, which diverged runs lack; `model` and `row` are unused."""
        return self.protocol_columns

    def get_rank(self, row: ResultRow) -> tuple[float, float]:
        """Returns the sort key of `row`: the supervised metric, then the reconstruction loss."""
        uses_log_loss = self.evaluation_spec.select_on == "loss" and "valid_log_loss" in row
        supervised_metric = row.get("valid_log_loss" if uses_log_loss else "valid_error", 0.0)
        loss = row["valid_loss" if self.data.valid else "train_loss"]
        if self.resolved.config.task == "impute" and self.resolved.config.blank:
            # The evaluation applies no `blank`, so the loss does not measure imputation.
            loss = row.get("impute_rmse", row.get("impute_category_error", loss))
        return supervised_metric, loss

    def get_group_rank(self, row: ResultRow) -> tuple[float, float]:
        """Returns the sort key of `row`: the label error, then the first available other error."""
        names = ["impute_rmse", "impute_category_error"] * (self.resolved.config.task == "impute")
        names += ["valid_rmse", "train_rmse", "impute_category_error", "valid_loss", "train_loss"]
        return row.get("valid_error", 0.0), next(row[name] for name in names if name in row)

    def compute_data_id(self) -> str:
        """Returns a CRC-32 of the unscaled values and the labels of each split."""
        checksum = 0
        for split in filter(None, (self.data.train, self.data.valid, self.data.test)):
            checksum = zlib.crc32(split.labels.tobytes(), checksum)
            for chunk in Rows(split.rows.source, split.rows.index).iter_chunks():
                checksum = zlib.crc32(np.ascontiguousarray(chunk).data, checksum)
        return f"{checksum:08x}"

    def finalize_model(self, model: RowModel) -> RowModel:
        """Returns `model` with its column marginals, detector and calibration scores, if any."""
        if correction.is_applicable(model):
            marginals = correction.fit_marginals(model, self.data.merge_train_and_valid_rows())
            model = dataclasses.replace(model, marginals=marginals)
        if self._fitted_detector:
            detector, scores = self._fitted_detector
            return dataclasses.replace(model, detector=detector, calibration_scores=scores)
        if not self.data.valid:
            return model
        sample = self.data.valid.rows.sample_rows(_CALIBRATION_ROW_COUNT)
        rows = Rows(sample.source, sample.index, model.preprocessor.scale_without_clipping)
        scores = CalibrationScores.fit(Scorer(model, rows).scores)
        return dataclasses.replace(model, calibration_scores=scores)

    @functools.cached_property
    def _calibrator(self) -> InputCalibrator:
        return InputCalibrator(self.data, self.resolved.spec.layers[0].objective)

    @functools.cached_property
    def _fitted_detector(self) -> tuple[Detector, CalibrationScores] | None:
        """The outlier detector and its calibration scores, fitted on training and validation rows.

        The value is None if `config.task` is set, or if the first layer is not a table model and
        does not predict a conditional distribution for each value.
        """
        config, layer = self.request.config, self.resolved.spec.stack[0]
        is_table_model = (
            isinstance(layer.architecture, Tabular) and self.data.preprocessor.scaling == "columns"
        )
        if config.task or not (is_table_model or conditionals.is_applicable(layer)):
            return None
        return Detector.fit(
            self.data.preprocessor, self.data.merge_train_and_valid_rows(), config.seed
        )
