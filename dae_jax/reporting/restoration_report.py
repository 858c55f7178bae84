"""The summaries that are printed before and after training a denoiser of images or signals."""

import numpy as np
import pandas as pd

from dae_jax.errors import escape_control_characters
from dae_jax.jobs.job import Job
from dae_jax.model.restoration import MIN_NOISE_LEVEL
from dae_jax.reporting import tables
from dae_jax.reporting.result import Result
from dae_jax.reporting.row_report import format_runs, tabulate_runs
from dae_jax.signals import noise_estimation
from dae_jax.tasks.restoration.task import RestorationTask

_METRIC_TITLES = {
    "psnr": "PSNR, dB",
    "ssim": "SSIM",
    "rmse": "RMSE",
    "estimated_rmse": "estimated RMSE",
}


def format_job(job: Job[RestorationTask]) -> str:
    """Returns a summary of the data and the runs of `job`, to print before training."""
    (collection, tiles, normalizer, supervision), config = job.task.data, job.task.resolved.config
    frame_type, channel_count = (
        ("signal", "image")[collection.spatial_rank - 1],
        len(normalizer.offset),
    )
    channel_names = [escape_control_characters(column.name) for column in collection.columns]
    frame_count, name_list = (
        len(np.unique(tiles.frame_indices)),
        f" ({', '.join(channel_names)})" * bool(channel_names),
    )
    lines = [
        f"Training on {frame_count:,} {frame_type}{'s' * (frame_count > 1)} of {channel_count} "
        f"channel{'s' * (channel_count > 1)}{name_list}, in {len(tiles.train):,} tiles"
    ]
    if supervision == "noisy":
        channel_names = channel_names or [f"channel {i + 1}" for i in range(channel_count)]
        noise_source = "specified" if config.sigma else "estimated"
        lines += [
            f"Noise {noise_source}{f' in {name}' * (channel_count > 1)}: {noise_model}"
            for name, noise_model in zip(
                channel_names, noise_estimation.format_noise_model(normalizer), strict=True
            )
        ]
    elif supervision == "clean" and not config.sigma:
        min_sigma, max_sigma = MIN_NOISE_LEVEL * normalizer.scale.min(), normalizer.scale.max()
        lines.append(
            f"Treated as clean. The model will cover σ from {min_sigma:.3g} to {max_sigma:.3g}"
        )
    elif supervision == "clean":
        lines.append("Treated as clean, with Gaussian noise added")
    details = [f"conv architecture of width {config.width}", f"{config.epochs} epochs"]
    return "\n".join([*lines, format_runs(job.spec, details)])


def format_result(job: Job[RestorationTask], result: Result) -> str:
    """Returns a Markdown table of the denoising metrics in `result`, and an explanatory note.

    The table has one row for each combination of the settings that `job` sweeps, averaged over the
    successful runs. The last row has the metrics of the noisy input, as a baseline.
    """
    runs, swept_names = tabulate_runs(result)
    runs, data = runs[runs.status == "ok"], job.task.data
    metrics = {name: title for name, title in _METRIC_TITLES.items() if name in runs}
    table_rows = [
        {"sigma" if name == "noise" else name: group[name].iloc[0] for name in swept_names}
        | {title: _format_mean(group[name]) for name, title in metrics.items()}
        for _, group in runs.groupby(swept_names, sort=False)
    ]
    baseline_row = {
        title: _format_mean(runs[f"noisy_{name}"].iloc[:1]) for name, title in metrics.items()
    }
    table_rows.append({next(iter(table_rows[0])): "noisy input"} | baseline_row)
    notes = {
        "clean": f"with noise of σ = {job.task.evaluation_sigma.mean():.3g} added",
        "pairs": "against its targets",
        "noisy": "by Stein's estimate, which assumes the noise model above",
    }
    split = "held-out data" if data.tiles.held_out else "training data (too little to hold out)"
    return f"\n{tables.format_markdown(table_rows)}On {split}, {notes[data.supervision]}."


def _format_mean(values: pd.Series) -> str:
    """Returns the mean of `values` as text, or "unknown" if any value is NaN.

    If there are at least two values, the half-width of the 95% confidence interval is appended.
    """
    if values.isna().any():
        return "unknown"
    interval = f" ± {tables.compute_confidence_interval(values):.2g}" if len(values) > 1 else ""
    return f"{values.mean():.4g}{interval}"
