"""The summaries that `dae train` prints before and after training on fixed-width rows."""

import jax
import pandas as pd

from dae_jax.config import as_tuple
from dae_jax.errors import escape_control_characters
from dae_jax.jobs.grid import format_settings, format_value
from dae_jax.jobs.job import Job
from dae_jax.preprocessing.labels import NumericLabelEncoder
from dae_jax.preprocessing.preprocessor import Preprocessor
from dae_jax.reporting import tables
from dae_jax.reporting.comparison_metrics import INPUT_SETTINGS
from dae_jax.reporting.result import Result
from dae_jax.tasks.prediction.heads import has_kernel_head
from dae_jax.tasks.representation.task import RepresentationTask
from dae_jax.training.specs import RunSpec

_MAX_PRINTED_COLUMNS = 60
_METRIC_TITLES = {
    "valid_error": "valid error %",
    "test_error": "test error %",
    "corrupted_test_error": "corrupted test %",
    "tuned_corrupted_test_error": "with tuned penalty",
    "impute_rmse": "impute RMSE",
    "impute_category_error": "impute error %",
}
_REGRESSION_TITLES = {
    "valid_error": "valid RMSE",
    "test_error": "test RMSE",
    "corrupted_test_error": "corrupted test RMSE",
}


def format_job(job: Job[RepresentationTask]) -> str:
    """Returns a summary of the data and the runs of `job`, to print before training."""
    dataset, data = job.task.request.data, job.task.data
    spec, config = job.spec, job.task.resolved.config
    splits = {"training": data.train, "validation": data.valid, "test": data.test}
    size_summary = ", ".join(
        f"{len(split.rows):,} {name}" for name, split in splits.items() if split
    )
    show_hint = not (config.label_kind or data.preprocessor.image_shape)
    label_summary = (
        data.label_encoder.format_summary(show_hint) if data.label_encoder else "no labels"
    )
    name = escape_control_characters(dataset.name)
    header = f"{name}: {size_summary} rows; {data.preprocessor.width} columns; {label_summary}"
    layer_widths = getattr(spec.stack[0].architecture, "widths", as_tuple(config.hidden))
    widths = " → ".join(map(str, layer_widths))
    details = [f"{widths} {config.activation} units", f"{config.corruption or 'no'} noise"]
    details += [f"{config.architecture} architecture"] * (config.architecture != "dense")
    details += [f"{config.distance} distance"] * bool(config.distance) + [f"{config.epochs} epochs"]
    details += [f"an ensemble of {spec.ensemble_size}"] * (spec.ensemble_size > 1)
    transforms = {"power": config.power, "components": config.components}
    details += [f"{name}={value:g}" for name, value in transforms.items() if value]
    return "\n".join([header, *format_columns(data.preprocessor), format_runs(spec, details)])


def format_runs(spec: RunSpec, details: list[str]) -> str:
    """Returns one line that states the run count of `spec` and the number and type of devices.

    The strings in `details` are appended to the line, separated by commas.
    """
    run_count = spec.run_count
    devices = f"{jax.device_count()} × {jax.local_devices()[0].device_kind}"
    return f"{run_count} run{'s' * (run_count > 1)} on {devices}: {', '.join(details)}"


def format_columns(preprocessor: Preprocessor) -> list[str]:
    """Returns one line for each column of `preprocessor`, with the column's name and type.

    After the first `_MAX_PRINTED_COLUMNS` columns, plain numeric columns are omitted, and a final
    line states how many were omitted.
    """
    lines = [
        escape_control_characters(f"  {column.name}: {column.format_summary()}")
        for i, column in enumerate(preprocessor.columns)
        if i < _MAX_PRINTED_COLUMNS or column.format_summary() != "numeric"
    ]
    omitted_count = len(preprocessor.columns) - len(lines)
    return lines + [f"  and {omitted_count} more numeric columns"] * bool(omitted_count)


def format_result(job: Job[RepresentationTask], result: Result) -> str:
    """Returns the summary of `result` that is printed after training, as Markdown.

    The main table has one row for each combination of the settings that `job` sweeps, averaged over
    the successful runs. Where applicable, baseline rows show a linear probe on the raw input and
    imputation by the mean or mode. Explanatory notes and a table of differences between settings,
    paired by seed, follow the main table.
    """
    spec, baseline_metrics = job.spec, job.task.evaluator.evaluate_baseline()
    runs, swept_names = tabulate_runs(result)
    titles = dict(_METRIC_TITLES)
    if isinstance(result.model.label_encoder, NumericLabelEncoder):
        titles |= _REGRESSION_TITLES
    elif result.model.settings["select_on"] == "loss":
        titles |= {"valid_log_loss": "valid log loss", "test_log_loss": "test log loss"}
    metrics = {name: title for name, title in titles.items() if name in runs}
    if set(swept_names) & set(INPUT_SETTINGS):
        metrics = {name: title for name, title in metrics.items() if "corrupted" not in name}
    loss_name = "valid_loss" if "valid_loss" in runs else "train_loss"
    # Different losses are not comparable.
    loss_name = loss_name.replace("loss", "rmse") if "loss" in runs else loss_name
    if "valid_error" not in runs and loss_name in runs:
        metrics[loss_name] = loss_name.replace("_", " ")
    table_rows = []
    for _, setting_runs in runs.groupby(swept_names, sort=False):
        successful_runs = setting_runs[setting_runs.status == "ok"]
        row = {name: setting_runs[name].iloc[0] for name in swept_names}
        row |= {
            title: tables.format_mean_and_interval(successful_runs[name])
            for name, title in metrics.items()
        }
        row["live units"] = (
            f"{successful_runs.live_units.mean():.0f}" if len(successful_runs) else ""
        )
        table_rows.append(
            row | setting_runs.status[setting_runs.status != "ok"].value_counts().to_dict()
        )
    for title, prefixes in (("raw input", ("valid", "test")), ("mean or mode", ("impute",))):
        baseline_row = {
            titles[name]: f"{value:.2f}"
            for name, value in baseline_metrics.items()
            if name.startswith(prefixes) and name in titles
        }
        table_rows += [{swept_names[0]: title} | baseline_row] if baseline_row else []
    notes = ["± is the 95% interval over seeds."] * (runs.seed.nunique() > 1)
    if "valid_error" in baseline_metrics or "test_error" in baseline_metrics:
        predictor = "the fine-tuned network" if "dropout" in runs else "a linear probe on the code"
        predictor = "the ladder network" if spec.joint else predictor
        if has_kernel_head(result.model):
            predictor = "a kernel head on the code and the columns"
        if {"architecture", "method", "finetune_epochs"} & set(swept_names):
            predictor = "each run's fine-tuned network or ladder, or else of a head on its code"
        notes.append(f"Errors are of {predictor}; raw input is a linear probe on the input.")
    if spec.joint and "valid_error" not in runs:
        notes.append("All labels were used for training; --valid_size=0.1 holds out 10% of them.")
    if "impute_rmse" in runs:
        notes.append("Imputation is of masked validation values, RMSE in scaled units.")
    if len(runs) > 1:
        criterion = "validation" if "valid_loss" in runs else "training loss"
        best_settings = format_settings(result.rows[result.best], [*swept_names, "seed"])
        notes.append(f"Best on {criterion}: {best_settings}.")
    differences = _format_paired_differences(runs, swept_names, metrics)
    return "\n" + tables.format_markdown(table_rows) + "\n".join(notes) + differences


def tabulate_runs(result: Result) -> tuple[pd.DataFrame, list[str]]:
    """Returns the rows of `result` with the swept settings as text, and those settings' names.

    If no setting is swept, the names are `["lam"]`, so that the rows always have a grouping key.
    """
    names = result.swept_settings or ["lam"]
    labels = {name: [format_value(row.get(name)) for row in result.rows] for name in names}
    return result.to_frame().assign(**labels), names


def _format_paired_differences(
    runs: pd.DataFrame, swept_names: list[str], metrics: dict[str, str]
) -> str:
    """Formats each setting's difference from the first setting, paired by seed.

    Args:
        runs: One result row per run.
        swept_names: The columns of `runs` that identify a setting.
        metrics: The title of each metric to compare, by column name.

    Returns:
        A heading and a Markdown table, or an empty string if there is no pair to compare.
    """
    # Pairing reduces variance: runs with equal seeds share initial weights, batch order and noise.
    reference_runs, *run_groups = (
        run_group[run_group.status == "ok"]
        for _, run_group in runs.groupby(swept_names, sort=False)
    )
    table_rows = [
        {name: setting_runs[name].iloc[0] for name in swept_names}
        | {
            title: tables.format_paired_difference(setting_runs, reference_runs, metric_name)
            for metric_name, title in metrics.items()
        }
        for setting_runs in run_groups
        if len(setting_runs) and len(reference_runs)
    ]
    reference_name = format_settings(runs.iloc[0].to_dict(), swept_names)
    heading = f"\n\nPaired differences from {reference_name}, by seed:\n"
    return heading + tables.format_markdown(table_rows).rstrip() if table_rows else ""
