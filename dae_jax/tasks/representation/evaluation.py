"""Computes the metrics in a row of results.csv."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import scipy

from dae_jax.backend.mapping import Layers
from dae_jax.io.rows import Rows, pad_rows, round_up_to_bucket
from dae_jax.model.objectives import Objective
from dae_jax.preprocessing.labels import NumericLabelEncoder
from dae_jax.preprocessing.splits import EncodedSplit, PreparedData
from dae_jax.presets.evaluation import Condition, EvaluationSpec
from dae_jax.tasks import forward
from dae_jax.tasks.imputation.masked_evaluation import ImputeFunction, compute_masked_errors
from dae_jax.tasks.prediction.heads import RowsFunction, bind_model, fit_linear_probes
from dae_jax.tasks.representation.corrupted_rows import corrupt_split
from dae_jax.tasks.representation.diagnostics import compute_diagnostics, is_collapsed
from dae_jax.tasks.representation.inference import reconstruct_scaled_rows
from dae_jax.tasks.state import RowModel

_SAMPLE_VALUE_COUNT = 2**21


class Evaluator:
    """Evaluates the runs of one sweep, all on the same rows under the same corruptions.

    `objective` defines the reconstruction loss, and `spec` the corruptions and noise levels.
    """

    def __init__(self, inputs: PreparedData, objective: Objective, spec: EvaluationSpec) -> None:
        self.inputs, self.objective, self.conditions = inputs, objective, spec.conditions
        preprocessor = inputs.preprocessor
        sample_size = int(np.clip(_SAMPLE_VALUE_COUNT // preprocessor.width, 64, 2048))
        rows = (inputs.valid or inputs.train).rows.sample_rows(sample_size)
        self.sample = rows.take()
        self.training_sample = inputs.train.rows.sample_rows(sample_size).take()
        scaled_values = preprocessor.make_untransformed_rows(rows).take()
        self._scaled_values = scaled_values[:, : len(preprocessor.offset)]
        # Padding to a common size lets the folds of a cross-validation share a compilation.
        self._padded_samples = [
            pad_rows(x, round_up_to_bucket(len(x))) for x in (self.sample, self.training_sample)
        ]

    def compile_diagnostics(self, layers: Layers) -> None:
        """Compiles the diagnostics of `layers` ahead of time, for a model without fine-tuning."""
        key = jax.ShapeDtypeStruct((2,), np.uint32)
        stacks = {"layers": [jax.eval_shape(layer.init, key) for layer in layers]}
        zeros = jax.tree.map(lambda array: np.zeros(array.shape, array.dtype), stacks)
        for condition in self.conditions:
            specs = self.objective, condition.objective, layers
            compute_diagnostics.compile(specs, zeros, *self._padded_samples, condition.level)

    def evaluate_model(
        self, model: RowModel, tuned_models: Sequence[RowModel] = ()
    ) -> dict[str, Any]:
        """Returns the `status` and the metrics of the run that trained `model`.

        `tuned_models` is empty, or has a copy of `model` for each condition, whose probe has the
        penalty that was selected under that condition.
        """
        results = [self._evaluate_reconstruction(model, condition) for condition in self.conditions]
        metrics, (live_count, *_) = zip(*results, strict=True)
        status = "collapsed" if is_collapsed(model, self._padded_samples[1], live_count) else "ok"
        row = {"status": status, "live_units": live_count} | self._build_columns(metrics)
        if model.layers[0].features.gaps and self.inputs.valid:
            row |= self._evaluate_imputation(functools.partial(reconstruct_scaled_rows, model))
        if model.label_encoder is not None:
            row |= self._evaluate_splits(bind_model(model, forward.compute_head_outputs), ["valid"])
            row |= self.evaluate_test_rows(model, tuned_models)
        return row

    def evaluate_test_rows(
        self, model: RowModel, tuned_models: Sequence[RowModel] = ()
    ) -> dict[str, float]:
        """Returns the label metrics of `model` and `tuned_models` on clean and corrupted tests."""
        row = self._evaluate_splits(bind_model(model, forward.compute_head_outputs), ["test"])
        metrics: list[dict[str, float]] = [{} for _ in self.conditions]
        for index, condition in enumerate(self.conditions):
            test = corrupt_split(self.inputs, "test", condition)
            if not test or not (condition.level or len(metrics) > 1):
                break
            models = {"corrupted_test_error": model}
            models |= {"tuned_corrupted_test_error": tuned_models[index]} if tuned_models else {}
            for name, candidate in models.items():
                outputs = bind_model(candidate, forward.compute_head_outputs)(test.rows)
                metrics[index][name] = self._compute_label_metrics(outputs, test)["error"]
        return row | self._build_columns(metrics)

    def evaluate_baseline(self) -> dict[str, float]:
        """Returns the metrics of the baselines that use no autoencoder.

        The baselines are a linear probe on the preprocessed inputs, if there are labels, and mean
        or mode imputation, if the first layer accepts missing values and there are validation rows.
        """
        features = self.objective.layer.features
        row: dict[str, float] = {}

        def expand_features(x: Any) -> np.ndarray:
            return np.asarray(features.expand_values(x))

        if features.gaps and self.inputs.valid:
            row |= self._evaluate_imputation(self.impute_mean_or_mode)
        if self.inputs.label_encoder is not None:
            (head,) = fit_linear_probes(
                self.inputs,
                lambda rows: expand_features(rows.take()),
                features.size,
                self.objective.layer.products,
            )

            def compute_outputs(rows: Rows) -> np.ndarray:
                chunks = [expand_features(x) @ head["kernel"] for x in rows.iter_chunks()]
                return np.concatenate(chunks) + head["bias"]

            row |= self._evaluate_splits(compute_outputs, ["valid", "test"])
        return row

    def _evaluate_reconstruction(
        self, model: RowModel, condition: Condition
    ) -> tuple[dict[str, float], int]:
        """Returns the label-free metrics of `model` under `condition`, and its live unit count."""
        stacks = {name: model.params[name] for name in model.params.keys() & {"layers", "tuned"}}
        specs = self.objective, condition.objective, model.layers
        *arrays, live_count = jax.device_get(
            compute_diagnostics(specs, stacks, *self._padded_samples, condition.level)
        )
        loss, reconstruction, code_shift = (array[: len(self.sample)] for array in arrays)
        prefix = "valid" if self.inputs.valid else "train"
        metrics = {f"{prefix}_loss": float(loss.mean())}
        errors = self.inputs.preprocessor.invert_transforms(reconstruction) - self._scaled_values
        if (errors := errors[~np.isnan(self._scaled_values)]).size:
            metrics[f"{prefix}_rmse"] = float(np.sqrt(np.square(errors, dtype=float).mean()))
        return metrics | {"code_shift": float(code_shift.mean())}, int(live_count)

    def _build_columns(self, metrics: Sequence[dict[str, float]]) -> dict[str, float]:
        """Returns the result columns for `metrics`, which has one dict for each condition.

        The primary condition's metrics have no suffix, and omit the corruption metrics at level 0.
        If there are several conditions, each also has the columns METRIC@CORRUPTION:LEVEL.
        """
        columns = {
            name: value
            for name, value in metrics[0].items()
            if self.conditions[0].level or name.startswith(("valid", "train"))
        }
        if len(self.conditions) > 1:
            for condition, values in zip(self.conditions, metrics, strict=True):
                columns |= {f"{name}@{condition.label}": value for name, value in values.items()}
        return columns

    def _evaluate_splits(
        self, predict_fn: RowsFunction, split_names: list[str]
    ) -> dict[str, float]:
        splits = {name: self.inputs.get_labelled_split(name) for name in split_names}
        return {
            f"{name}_{metric}": value
            for name, split in splits.items()
            if split
            for metric, value in self._compute_label_metrics(predict_fn(split.rows), split).items()
        }

    def _compute_label_metrics(self, outputs: np.ndarray, split: EncodedSplit) -> dict[str, float]:
        """Returns the metrics of the head's `outputs` against the labels of `split`.

        For classes, "error" is the error rate in percent, and "log_loss" is the cross-entropy. For
        numeric labels, "error" is the RMSE in the original units.
        """
        label_encoder, y = self.inputs.label_encoder, split.labels
        compute_mean = functools.partial(np.average, weights=split.weights)
        if isinstance(label_encoder, NumericLabelEncoder):
            targets = label_encoder.offset + label_encoder.scale * y.astype(float)
            residuals = label_encoder.decode_predictions(outputs) - targets
            return {"error": float(np.sqrt(compute_mean(np.square(residuals))))}
        # A class that is absent from training counts as an error, and adds 0 to the log loss.
        log_probs = np.pad(scipy.special.log_softmax(outputs, 1), ((0, 0), (0, 1)))
        return {
            "error": float(100 * compute_mean(outputs.argmax(1) != y)),
            "log_loss": float(-compute_mean(log_probs[np.arange(len(y)), y])),
        }

    def _evaluate_imputation(self, impute_fn: ImputeFunction) -> dict[str, float]:
        numeric_count, metrics = len(self.inputs.preprocessor.offset), {}
        errors = self.compute_imputation_errors(impute_fn)
        numeric_errors, category_errors = errors[:, :numeric_count], errors[:, numeric_count:]
        if numeric_errors.count():
            metrics["impute_rmse"] = float(np.sqrt(numeric_errors.mean()))
        if category_errors.count():
            metrics["impute_category_error"] = float(100 * category_errors.mean())
        return metrics

    def compute_imputation_errors(self, impute_fn: ImputeFunction) -> Any:
        """Returns the error of `impute_fn` at each value of `sample`, when that value is masked.

        The result is a masked array from `compute_masked_errors`, in scaled units.
        """
        preprocessor = self.inputs.preprocessor
        scaled_values = preprocessor.invert_transforms(self.sample)
        return compute_masked_errors(impute_fn, scaled_values, len(preprocessor.offset))

    def impute_mean_or_mode(self, rows: np.ndarray) -> np.ndarray:
        """Returns one row with each column's training mean, or its mode if it is categorical.

        The result is the baseline imputation for every row, so the argument `rows` is unused.
        """
        observed_values = np.ma.masked_invalid(self.training_sample)
        fill_values = observed_values.mean(0).filled(0)
        for index in range(self.objective.layer.features.numeric, len(fill_values)):
            column = self.inputs.preprocessor.input_columns[index]
            counts = np.bincount(observed_values[:, index].compressed().astype(int), minlength=1)
            fill_values[index] = counts[: column.category_count - bool(column.rare_counts)].argmax()
        return self.inputs.preprocessor.invert_transforms(fill_values)
