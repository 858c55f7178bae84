"""Reproduces Fig. 3 of Sanchez Giraldo: the energy without and with the consistency term.

    python -m experiments.fig3_energy

The energy of a two-dimensional point is its squared reconstruction error. For each seed,
`compute_energy_metrics` measures how much lower the energy is on the data than near the data. The
script takes under a minute on two cores.
"""

import math
from typing import Any

import numpy as np
import pandas as pd
import scipy.spatial
from absl import flags
from sklearn.metrics import roc_auc_score

from dae_jax import plots
from dae_jax.cli.console import run_binary
from dae_jax.data.toys import MIXTURE
from dae_jax.io.files import write_text
from dae_jax.reporting import tables
from experiments import toy
from experiments.summary import compare_conditions

SEEDS = flags.DEFINE_integer("seeds", 20, "Seeds per objective.")
AXIS_LIMITS = (-6.0, 10.0, -6.5, 2.5)
OBJECTIVES: dict[str, dict[str, Any]] = {
    "Eq. (1), plain": {"lam": math.inf},
    "Eq. (2), squared distance": {"distance": "squared"},
    "Eq. (2), distance over variance": {"distance": "normalized"},
}


def compute_energy_metrics(
    on_data_energy: np.ndarray, off_data_energy: np.ndarray
) -> dict[str, float]:
    """Returns two measures of how far `off_data_energy` exceeds `on_data_energy`.

    The arguments are the energies of the data points and of points near the data. "ravine depth" is
    log₁₀ of the ratio of their medians. "separation %" is the ROC AUC, in percent, with which the
    energy discriminates between the two sets of points.
    """
    separation = roc_auc_score(
        np.arange(len(on_data_energy) + len(off_data_energy)) >= len(on_data_energy),
        np.concatenate([on_data_energy, off_data_energy]),
    )
    return {
        "ravine depth": np.log10(np.median(off_data_energy) / np.median(on_data_energy)),
        "separation %": 100 * separation,
    }


def main() -> None:
    data_points, grid = MIXTURE.sample(2000, seed=1), plots.plane(AXIS_LIMITS, 120)
    points = grid.reshape(-1, 2)
    # Off-data points are between one and four times `toy.NOISE_STD` from the nearest data point.
    nearest_distances = scipy.spatial.KDTree(data_points).query(points)[0]
    off_data_points = points[
        (nearest_distances > toy.NOISE_STD) & (nearest_distances < 4 * toy.NOISE_STD)
    ]
    figure, axes = plots.panels(1, 3, (4.8, 3.8), sharey=True)
    rows: list[dict[str, Any]] = []
    for ax, (name, objective) in zip(axes[0], OBJECTIVES.items(), strict=True):
        settings: dict[str, Any] = {
            "hidden": 20,
            "activation": "relu",
            "tied": False,
            "seeds": SEEDS.value,
        }
        runs = toy.list_successful_runs(toy.train_models(MIXTURE, **settings, **objective))
        rows += [
            {"objective": name, "seed": row["seed"]}
            | compute_energy_metrics(model.score(data_points), model.score(off_data_points))
            for row, model in runs
        ]
        contours = plots.energy_map(ax, data_points[:500], grid, runs[0][1].score(points))
        depth = tables.format_mean_and_interval([row["ravine depth"] for row in rows[-len(runs) :]])
        ax.set_title(f"{name}\ndepth over seeds {depth}")
    comparison = compare_conditions(
        pd.DataFrame(rows), ["objective"], ["ravine depth", "separation %"]
    )
    table = comparison.to_markdown()
    figure.colorbar(contours, ax=axes, label="log₁₀ ‖x − f(x)‖²", shrink=0.7)
    figure.suptitle(
        "Reconstruction energy of twenty ReLU units (λ = 1, first seed). "
        "A good model is dark along the data (white dots) and bright off it.\n"
        "Depth is log₁₀ of the median energy just off the data over that on it."
    )
    plots.save_figure(figure, toy.get_output_path("fig3_energy.png"))
    write_text(toy.get_output_path("fig3_energy.md"), table)
    print(f"{table}Wrote {toy.get_output_path('fig3_energy.png')}")


if __name__ == "__main__":
    run_binary(main)
