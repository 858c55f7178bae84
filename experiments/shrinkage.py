"""Shows that an untied linear encoder minimises the consistency term by shrinking its codes.

    python -m experiments.shrinkage

Section 2.3 of Sanchez Giraldo describes this effect of the squared distance. The script plots the
scale of the code without and with three remedies, and takes under a minute on two cores.
"""

from typing import Any

import numpy as np

from dae_jax import plots
from dae_jax.cli.console import run_binary
from dae_jax.data.toys import GAUSSIAN
from dae_jax.io.files import write_text
from dae_jax.reporting import tables
from experiments import toy

VARIANTS: dict[str, dict[str, Any]] = {
    "Untied, squared distance": {"tied": False, "distance": "squared"},
    "Remedy: tied weights": {"tied": True, "distance": "squared"},
    "Remedy: distance over variance": {"tied": False, "distance": "normalized"},
    "Remedy: batch normalisation": {"tied": False, "distance": "squared", "batch_norm": True},
}


def compute_code_stds(epoch_counts: list[int], **variant: Any) -> list[float]:
    """Trains a linear autoencoder with the settings in `variant`, for each of `epoch_counts`.

    Returns:
        For each model, the square root of the total variance of the codes of held-out points.
    """
    result = toy.train_models(
        GAUSSIAN, {"epochs": epoch_counts}, epochs=None, hidden=10, activation="linear", **variant
    )
    points = GAUSSIAN.sample(2000, seed=1)
    return [float(np.sqrt(model.encode(points).var(0).sum())) for model in result.models]


def main() -> None:
    epoch_counts = sorted(
        {max(1, round(toy.EPOCHS.value * multiplier)) for multiplier in (0.01, 0.1, 1, 10)}
    )
    figure, axes = plots.panels(1, 1, (7, 4.2))
    table_rows = []
    for name, variant in VARIANTS.items():
        code_stds = compute_code_stds(epoch_counts, **variant)
        axes[0, 0].loglog(epoch_counts, code_stds, marker="o", label=name)
        formatted_stds = {
            f"{epochs} epochs": f"{std:.3f}"
            for epochs, std in zip(epoch_counts, code_stds, strict=True)
        }
        table_rows.append({"spread of the code": name} | formatted_stds)
    axes[0, 0].set(xlabel="epochs of training", ylabel="spread of the code, √(total variance)")
    axes[0, 0].set_title("Unremedied, a linear encoder shrinks to dodge the penalty (λ = 1)")
    axes[0, 0].legend()
    plots.save_figure(figure, toy.get_output_path("shrinkage.png"))
    write_text(toy.get_output_path("shrinkage.md"), tables.format_markdown(table_rows))
    print(f"{tables.format_markdown(table_rows)}Wrote {toy.get_output_path('shrinkage.png')}")


if __name__ == "__main__":
    run_binary(main)
