"""Matplotlib figures of arrays. No function requires a display or modifies pyplot's state."""

import math
import pathlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from dae_jax.io.files import write_atomically
from dae_jax.reporting import tables

_MAX_CURVES = 60
_HEAT_MAP_STYLE = {"vmin": 0, "vmax": 1, "aspect": "auto", "interpolation": "nearest"}


def panels(rows: int, columns: int, size: tuple[float, float], **shared: Any) -> tuple[Figure, Any]:
    """Creates a figure with a grid of subplots.

    Args:
        rows: The number of subplot rows.
        columns: The number of subplot columns.
        size: The approximate width and height of each subplot, in inches.
        **shared: Keyword arguments of `Figure.subplots`, such as `sharex`.

    Returns:
        The figure, and its axes as an array of shape [rows, columns].
    """
    figure = Figure((columns * size[0], rows * size[1]), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, **shared)


def save_figure(figure: Figure, path: pathlib.Path) -> None:
    """Writes `figure` to `path` atomically, in the format of its extension."""
    with write_atomically(path) as partial_path:
        figure.savefig(partial_path, dpi=100)


def _tile_images(images: np.ndarray, column_count: int) -> np.ndarray:
    """Returns one image in which `images` are arranged in a grid of `column_count` columns.

    Pixel values are clipped to [0, 1], NaN becomes 0.5, and white lines separate the images.
    """
    padding = [(0, -len(images) % column_count), (0, 1), (0, 1)] + [(0, 0)] * (images.ndim - 3)
    tiles = np.pad(np.nan_to_num(images, nan=0.5).clip(0, 1), padding, constant_values=1)
    return np.vstack([np.hstack(row) for row in tiles.reshape(-1, column_count, *tiles.shape[1:])])


def filters(kernels: Mapping[str, np.ndarray], shape: tuple[int, ...] | None) -> Figure:
    """Plots the weights of the first 100 units of each kernel, normalised per unit.

    Args:
        kernels: Weight matrices of shape [input_count, unit_count], by subplot title.
        shape: The image shape of an input, or None to plot each kernel as a heat map.

    Returns:
        A figure with one subplot per kernel.
    """
    figure, axes = panels(1, len(kernels), (4.5, 4.8))
    for ax, (title, kernel) in zip(axes[0], kernels.items(), strict=True):
        weights = kernel.T[:100]
        weights = 0.5 + weights / (2 * np.abs(weights).max(1, keepdims=True) + 1e-12)
        if shape:
            _draw_image(ax, _tile_images(weights.reshape(-1, *shape), 10))
        else:
            ax.imshow(weights, cmap="RdBu_r", **_HEAT_MAP_STYLE)
            ax.set(xlabel="input", ylabel="unit")
        ax.set_title(title)
    return figure


def plot_batches(batches: Mapping[str, np.ndarray], shape: tuple[int, ...] | None) -> Figure:
    """Plots each batch as images or as a heat map, with the colour scale of the first batch.

    Args:
        batches: Arrays of shape [row_count, width], by subplot title.
        shape: The image shape of a row, or None to plot heat maps.

    Returns:
        A figure with one subplot per batch.
    """
    figure, axes = panels(len(batches), 1, (10, 1.15 if shape else 2))
    reference_batch = next(iter(batches.values()))
    for ax, (title, values) in zip(axes[:, 0], batches.items(), strict=True):
        scaled_values = normalize_values(values, reference_batch)
        if shape:
            _draw_image(ax, _tile_images(scaled_values.reshape(-1, *shape), len(values)))
        else:
            ax.imshow(scaled_values, **_HEAT_MAP_STYLE)
            ax.set(xlabel="scaled column (white: missing)", ylabel="row")
        ax.set_title(title, loc="left")
    return figure


def normalize_values(values: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Returns `values` scaled so that the range of `reference` becomes [0, 1], and clipped."""
    min_value, max_value = np.nanmin(reference), np.nanmax(reference)
    return ((values - min_value) / ((max_value - min_value) or 1)).clip(0, 1)


def _draw_image(ax: Any, image: np.ndarray) -> None:
    ax.imshow(image, cmap="gray", vmin=0, vmax=1, interpolation="nearest")
    ax.set_axis_off()


def plot_learning_curves(curves: Sequence[Mapping[str, Any]], settings: Sequence[str]) -> Figure:
    """Plots the training and validation curves of the first `_MAX_CURVES` runs of a sweep.

    Args:
        curves: For each run, the metric histories by stage name.
        settings: For each run, a label of its hyperparameters, which determines its colour.

    Returns:
        A figure with one subplot per stage.
    """
    stages = list(dict.fromkeys(stage for run_curves in curves for stage in run_curves))
    figure, axes = panels(1, len(stages), (5, 3.8))
    colours = {setting: f"C{i % 10}" for i, setting in enumerate(dict.fromkeys(settings))}
    for ax, stage in zip(axes[0], stages, strict=True):
        has_errors = all("train_error" in run[stage] for run in curves if stage in run)
        metric = "error" if has_errors else "loss"
        for run_curves, setting in zip(curves[:_MAX_CURVES], settings, strict=False):
            if stage not in run_curves:
                continue
            # Skip the point before training, whose value would dominate the y-axis range.
            epoch_slice = slice(len(run_curves[stage]["epoch"]) > 1, None)
            for split, line_style in (("train", "-"), ("valid", ":")):
                if values := run_curves[stage].get(f"{split}_{metric}"):
                    points = run_curves[stage]["epoch"][epoch_slice], values[epoch_slice]
                    ax.plot(*points, line_style, color=colours[setting], linewidth=1.2)
        ylabel = "error, %" if metric == "error" else "loss"
        ax.set(title=f"{stage} (dotted: validation)", xlabel="epoch", ylabel=ylabel)
    if 1 < len(colours) <= 10:
        for setting, colour in colours.items():
            axes[0, 0].plot([], color=colour, label=setting)
        axes[0, 0].legend(fontsize="small")
    return figure


def plot_error_by_lambda(runs: pd.DataFrame) -> Figure:
    """Plots the mean test error against λ with 95% confidence intervals (Sanchez Giraldo, Fig. 4).

    λ is the `lam` setting, the inverse weight of the consistency term.

    Args:
        runs: One result row per run. The runs with λ = ∞ are drawn as one horizontal band per
            learning rate.

    Returns:
        A figure with subplots for clean and for corrupted inputs.
    """
    titles = {"test_error": "Clean test inputs", "corrupted_test_error": "Corrupted test inputs"}
    if "tuned_corrupted_test_error" in runs:
        titles["tuned_corrupted_test_error"] = "Corrupted, with the penalty tuned for them"
    figure, axes = panels(1, len(titles), (5, 3.8))
    runs = runs[runs.status != "diverged"]
    baselines_by_rate = runs[runs.lam == math.inf].groupby("learning_rate")
    runs_by_lam = runs[runs.lam < math.inf].groupby("lam")
    for ax, (metric, title) in zip(axes[0], titles.items(), strict=True):
        for i, (learning_rate, errors) in enumerate(baselines_by_rate[metric], 1):
            mean = errors.mean()
            half_width = np.nan_to_num(tables.compute_confidence_interval(errors))
            ax.axhline(mean, color=f"C{i}", label=f"plain, λ = ∞, at rate {learning_rate:g}")
            ax.axhspan(mean - half_width, mean + half_width, color=f"C{i}", alpha=0.2, linewidth=0)
        mean = runs_by_lam[metric].mean()
        interval = runs_by_lam[metric].agg(tables.compute_confidence_interval).fillna(0)
        ax.errorbar(mean.index, mean, interval, marker="o", capsize=3, label="with consistency")
        ax.set(xscale="log", title=title, ylabel="test error of a linear probe, %")
        ax.set_xlabel("λ (smaller: a stronger consistency term)")
    axes[0, 0].legend(title=f"Mean and 95% interval of {runs.seed.nunique()} seeds")
    return figure


def plane(limits: tuple[float, float, float, float], points: int) -> np.ndarray:
    """Returns the (x, y) coordinates of a regular grid, with shape [points, points, 2].

    Args:
        limits: The minimum x, maximum x, minimum y and maximum y of the grid.
        points: The number of grid points along each axis.
    """
    x, y = np.linspace(*limits[:2], points), np.linspace(*limits[2:], points)
    return np.stack(np.meshgrid(x, y), axis=-1).astype(np.float32)


def plot_projection(ax: Any, clean: np.ndarray, noisy: np.ndarray, outputs: np.ndarray) -> None:
    """Plots 2-D `clean` points, their `noisy` copies and the model's `outputs` on `ax`."""
    ax.scatter(*noisy.T, s=4, color="0.8", label="corrupted input")
    ax.scatter(*clean.T, s=4, color="C0", alpha=0.6, label="clean data")
    ax.scatter(*outputs.T, s=4, color="C3", label="model output")
    ax.set_aspect("equal")


def vector_field(ax: Any, clean: np.ndarray, grid: np.ndarray, outputs: np.ndarray) -> None:
    """Plots `clean` points on `ax`, with an arrow along `outputs - grid` at each `grid` point."""
    ax.scatter(*clean.T, s=4, color="C0", alpha=0.6)
    ax.quiver(*grid.T, *(outputs - grid).T, angles="xy", color="0.2", width=0.003)
    ax.set_aspect("equal")


def energy_map(ax: Any, clean: np.ndarray, grid: np.ndarray, energy: np.ndarray) -> Any:
    """Plots filled contours of log₁₀ `energy`, with the data points on top.

    Args:
        ax: The axes to draw on.
        clean: The data points, of shape [point_count, 2].
        grid: The coordinates that `plane` returns.
        energy: One value per grid point.

    Returns:
        The contour set, for use in a colour bar.
    """
    log_energy = np.log10(energy + 1e-12).reshape(grid.shape[:2])
    x, y, levels = grid[..., 0], grid[..., 1], np.arange(-2.5, 1.6, 0.25)
    contours = ax.contourf(x, y, log_energy, levels, cmap="viridis", extend="both")
    ax.scatter(*clean.T, s=2, color="white", alpha=0.7)
    ax.set_aspect("equal")
    return contours


def plot_error_by_label_count(runs: pd.DataFrame) -> Figure:
    """Returns a log-log plot of the error against the number of labels, with a line per method.

    Args:
        runs: One row per run, with the columns `method`, `labels` (the label count) and `error` (in
            percent). Each run is drawn as a dot, and the lines connect the means.
    """
    figure, ((ax,),) = panels(1, 1, (6, 4))
    for method, method_runs in runs.groupby("method"):
        (line,) = ax.plot(method_runs.groupby("labels").error.mean(), "o-", label=method)
        ax.plot(method_runs.labels, method_runs.error, ".", color=line.get_color(), alpha=0.4)
    ax.set(xscale="log", yscale="log", xlabel="Labels", ylabel="Error, %")
    ax.set_yticks([1, 2, 5, 10, 20], ["1", "2", "5", "10", "20"])
    ax.legend()
    return figure
