"""The model, tables and figures that `dae train` writes to its run directory."""

import functools
import json
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from dae_jax import denoising_plots, plots
from dae_jax.io.files import write_text
from dae_jax.jobs.grid import format_directory_name, format_settings
from dae_jax.jobs.job import Job
from dae_jax.jobs.plan import Plan
from dae_jax.model import conditionals
from dae_jax.reporting import outlier_plots, table_plots, tables
from dae_jax.reporting.result import Result
from dae_jax.serialization.model_directory import save_model
from dae_jax.tables.columns import Column
from dae_jax.tasks import forward
from dae_jax.tasks.imputation.inference import sample_values
from dae_jax.tasks.representation.corrupted_rows import corrupt_on_host
from dae_jax.tasks.representation.inference import reconstruct_scaled_rows
from dae_jax.tasks.representation.task import RepresentationTask
from dae_jax.tasks.restoration.task import RestorationTask
from dae_jax.trained_model import Model
from dae_jax.training.specs import FinetuneSettings, Member

_EXAMPLE_COUNT = 12
_FRAME_COUNT = 3
_MODEL_FIGURES = {"filters.png", "reconstructions.png", "accuracy.png", "distributions.png"}


def write_artifacts(plan: Plan, job: Job[Any], result: Result) -> list[str]:
    """Writes the model, the result tables and the figures of a sweep.

    Args:
        plan: The sweep, whose work directory receives the files.
        job: The job of the best run.
        result: The result of the sweep.

    Returns:
        The names of the files in the work directory, other than `model/`.
    """
    workdir = plan.workdir
    save_model(result.model, workdir / "model")
    rows = result.to_frame()
    if result.models:
        rows["model"] = _save_run_models(plan, result)
    description = {"swept_settings": result.swept_settings, "data_id": result.data_id}
    write_text(workdir / "sweep.json", json.dumps(description, indent=2) + "\n")
    tables.write_csv(workdir / "results.csv", rows)
    curves = [
        pd.DataFrame({"run": run_index, "stage": stage} | points)
        for run_index, stages in enumerate(result.curves)
        for stage, points in stages.items()
    ]
    tables.write_csv(workdir / "curves.csv", pd.concat(curves).dropna(subset="epoch"))

    swept_names = result.swept_settings or ["lam"]
    successful_indices = [
        run_index for run_index, row in enumerate(result.rows) if row["status"] == "ok"
    ]
    labels = [
        format_settings(result.rows[run_index], swept_names) for run_index in successful_indices
    ]
    figures = {
        "curves.png": plots.plot_learning_curves(
            [result.curves[run_index] for run_index in successful_indices], labels
        )
    }
    if result.model.is_restoration:
        figures |= _draw_restoration_figures(job, result)
    else:
        figures |= _draw_row_figures(job, result)
    for name in _MODEL_FIGURES - figures.keys():
        (workdir / name).unlink(missing_ok=True)  # It shows an earlier best run.
    for name, figure in figures.items():
        plots.save_figure(figure, workdir / name)
    file_names = ["results.csv", "curves.csv", "config.json", *figures]
    file_names += result.compare().save(workdir) if len(result.rows) > 1 else []
    return file_names + ["models/"] * bool(result.models)


def _save_run_models(plan: Plan, result: Result) -> list[str | None]:
    """Returns the relative path of each model of `result`, after saving it under `plan.workdir`.

    A path depends only on its run, so it stays valid when the sweep gains more runs.
    """
    paths: list[str | None] = []
    directories = plan.list_run_directories()
    for row, model, directory in zip(result.rows, result.models, directories, strict=True):
        name = format_directory_name(row, (*Member._fields, *FinetuneSettings._fields))
        path = directory / "models" / name
        if model is not None and not path.exists():
            save_model(model, path)
        paths.append(path.relative_to(plan.workdir).as_posix() if model else None)
    return paths


def _draw_restoration_figures(job: Job[RestorationTask], result: Result) -> dict[str, Figure]:
    examples = job.task.denoise_examples(result.model)
    pairs = [
        pair for example in examples for pair in zip(example.noisy, example.denoised, strict=True)
    ]
    return {"denoised.png": denoising_plots.before_and_after(pairs[:_FRAME_COUNT])}


def _draw_row_figures(job: Job[RepresentationTask], result: Result) -> dict[str, Figure]:
    model, preprocessor = result.model, result.model.preprocessor
    is_table = preprocessor.scaling == "columns" and model.layers[0].features.gaps
    is_table = is_table and not (preprocessor.image_shape or preprocessor.transforms)
    figures = _draw_table_figures(job, model) if is_table else _draw_image_figures(job, result)
    if model.calibration_scores:
        figures["scores.png"] = outlier_plots.plot_score_histogram(model.calibration_scores)
    return figures


def _draw_image_figures(job: Job[RepresentationTask], result: Result) -> dict[str, Figure]:
    model, figures = result.model, {}
    image_shape = model.preprocessor.image_shape
    if (kernel := model.params["layers"][0]["encoder"].get("kernel")) is not None:
        for transform in reversed(model.preprocessor.transforms):
            kernel = transform.backproject_kernel(kernel)
        filter_shape = image_shape if len(kernel) == model.preprocessor.width else None
        figures["filters.png"] = plots.filters({"First-layer filters": kernel}, filter_shape)
    examples = _reconstruct_examples(job, result)
    return figures | {"reconstructions.png": plots.plot_batches(examples, image_shape)}


def _draw_table_figures(job: Job[RepresentationTask], model: Model) -> dict[str, Figure]:
    preprocessor, evaluator = model.preprocessor, job.task.evaluator
    columns = preprocessor.input_columns or [
        Column(f"column {i}") for i in range(preprocessor.width)
    ]
    imputers: dict[str, Any] = {
        "error": functools.partial(reconstruct_scaled_rows, model),
        "baseline": evaluator.impute_mean_or_mode,
    }
    numeric_mask = np.arange(len(columns)) < len(preprocessor.offset)
    errors = pd.DataFrame({"numeric": numeric_mask}, [column.name for column in columns])
    for name, impute in imputers.items():
        mean_errors = evaluator.compute_imputation_errors(impute).mean(0).filled(np.nan)
        errors[name] = np.where(numeric_mask, np.sqrt(mean_errors), 100 * mean_errors)
    figures = {"accuracy.png": table_plots.plot_column_errors(errors)}

    inputs = masked_inputs = evaluator.training_sample
    title = "Observed and imputed values"
    if not np.isnan(inputs).any():
        masked_inputs = np.where(
            np.random.default_rng(0).random(inputs.shape) < 0.2, np.nan, inputs
        )
        title = "Observed values, and imputations of a masked 20%"
    missing_mask = np.isnan(masked_inputs)
    rows = preprocessor.make_input_rows(preprocessor.unscale_inputs(masked_inputs))
    imputed_values = preprocessor.unscale_and_clip(model.apply(forward.reconstruct_values, rows))
    values_by_source = {
        "observed": np.where(np.isnan(inputs), np.nan, preprocessor.unscale_and_clip(inputs)),
        "imputed": np.where(missing_mask, imputed_values, np.nan),
    }
    if conditionals.is_applicable(model.layers[0]):
        samples = sample_values(model, 0, np.random.default_rng(0), rows)
        values_by_source["sampled"] = np.where(missing_mask, samples, np.nan)
    panels = {
        columns[i].name: _stack_column_values(values_by_source, i, columns[i])
        for i in np.flatnonzero(missing_mask.any(0) & ~missing_mask.all(0))[:20].tolist()
    }
    if panels:
        figures["distributions.png"] = table_plots.plot_distributions(panels, title)
    return figures


def _stack_column_values(
    values_by_source: dict[str, np.ndarray], column_index: int, column: Column
) -> pd.DataFrame:
    """Stacks the values of one column from several arrays.

    Args:
        values_by_source: Arrays of shape [row_count, column_count], by source name.
        column_index: The index of the column in each array.
        column: The column's schema, which decodes categories and dates.

    Returns:
        A frame with the columns `source` and `value`, without missing values.
    """
    frames = [
        pd.DataFrame({"source": name, "value": values[:, column_index]})
        for name, values in values_by_source.items()
    ]
    frame = pd.concat(frames).dropna()
    if column.categories:
        category_names = [
            *column.categories[: column.category_count - bool(column.rare_counts)],
            "(rare categories)",
        ]
        codes = frame.value.astype(int).clip(upper=column.category_count - 1)
        return frame.assign(value=np.array(category_names, object)[codes])
    # Scaling and unscaling turn an exact zero into rounding error.
    frame["value"] = frame.value.mask(frame.value.abs() < 1e-6 * frame.value.std(), 0)
    if "%d" in column.time_format:
        return frame.assign(value=pd.to_datetime(frame.value, unit="s"))
    return frame


def _reconstruct_examples(job: Job[RepresentationTask], result: Result) -> dict[str, np.ndarray]:
    """Returns `_EXAMPLE_COUNT` sample rows of `job` in three versions, keyed by subplot title.

    The versions are the clean rows, the rows corrupted at the noise level of the best run, and the
    reconstructions of the corrupted rows by `result.model`.
    """
    clean_rows = job.task.evaluator.sample[:_EXAMPLE_COUNT]
    model, preprocessor = result.model, result.model.preprocessor
    noise_level = result.rows[result.best]["noise"]
    # The corrupted rows are unscaled, so that they are preprocessed as user data would be.
    noisy_rows = preprocessor.unscale_inputs(
        corrupt_on_host(job.spec.layers[0].objective, clean_rows, noise_level)
    )
    reconstruction = model.apply(
        forward.reconstruct_values, preprocessor.make_input_rows(noisy_rows)
    )
    examples = {
        "Clean": preprocessor.unscale_inputs(clean_rows),
        "Corrupted": noisy_rows,
        "Reconstructed": preprocessor.unscale_and_clip(reconstruction),
    }
    return {
        name: preprocessor.make_untransformed_rows(preprocessor.make_input_rows(values)).take()
        for name, values in examples.items()
    }
