"""Figures of anomaly scores."""

import numpy as np
from matplotlib.figure import Figure

from dae_jax.plots import normalize_values, panels
from dae_jax.tasks.outliers.conformal import FDR, CalibrationScores


def plot_score_histogram(calibration_scores: CalibrationScores) -> Figure:
    """Returns a histogram of `calibration_scores`, with vertical lines at two thresholds.

    One line marks the score whose p-value is 0.05. The other marks the score above which rows are
    outliers at the false discovery rate `FDR`.
    """
    figure, axes = panels(1, 1, (7, 4))
    ax, scores = axes[0, 0], calibration_scores.scores.astype(float).clip(1e-6)
    bin_edges = np.geomspace(0.95 * scores[0], 1.05 * scores[-1], 60)
    ax.hist(scores, bin_edges, color="0.6", log=True)
    # This is the Benjamini–Hochberg p-value threshold, computed for at least one outlier.
    fdr_threshold = FDR * max(1, calibration_scores.outlier_count) / len(scores)
    p_values = {
        "p = 0.05": 0.05,
        f"Outliers at a {FDR:.0%} FDR: {calibration_scores.outlier_count:,}": fdr_threshold,
    }
    for (label, p_value), colour in zip(p_values.items(), ("C0", "C3"), strict=True):
        threshold = min(calibration_scores.compute_threshold(p_value), 1e6 * scores[-1])
        ax.axvline(threshold, color=colour, label=label)
    ax.set(xscale="log", xlabel="score", ylabel="rows", title="Scores of held-out rows")
    # The lines span the height of the axes, so they could cross a legend inside.
    figure.legend(loc="outside lower center", ncols=2)
    return figure


def plot_attribution_maps(
    row_numbers: np.ndarray,
    input_images: np.ndarray,
    reconstructions: np.ndarray,
    attributions: np.ndarray,
) -> Figure:
    """Plots each input image above its reconstruction and its score attribution.

    Args:
        row_numbers: The row number of each image, for its title.
        input_images: The input images.
        reconstructions: The model's reconstructions.
        attributions: The contribution of each pixel to the anomaly score.

    Returns:
        A figure with one column of three subplots per image.
    """
    figure, axes = panels(3, len(row_numbers), (1.2, 1.35))
    for i, row_number in enumerate(row_numbers):
        for ax, image in zip(axes[:2, i], (input_images[i], reconstructions[i]), strict=True):
            ax.imshow(normalize_values(image, reconstructions), "gray", vmin=0, vmax=1)
        axes[2, i].imshow(np.atleast_3d(attributions[i]).sum(-1), "inferno", vmin=0)
        axes[0, i].set_title(f"row {row_number}", fontsize="medium")
    for ax in axes.flat:
        ax.set(xticks=[], yticks=[])
    for ax, name in zip(axes[:, 0], ("found", "expected", "share of score"), strict=True):
        ax.set_ylabel(name)
    return figure
