"""Compares settings of the consistency term with the plain and the contractive autoencoder.

    python -m experiments.distances

The settings are the distance function and `lam`, the inverse weight of the term. The script
evaluates one frozen layer with a linear probe, on clean digits and on digits with a noise
background. Every setting sweeps the same learning rates, and the validation error selects the best
rate. It takes about four minutes on two cores.
"""

import math
from typing import Any

import pandas as pd
from absl import flags

import dae_jax
from dae_jax.cli.console import open_progress_bar, run_binary
from dae_jax.cli.options import DATA_DIR_HELP
from dae_jax.io.files import parse_local_path, write_text
from dae_jax.reporting import tables
from experiments.summary import compare_conditions, select_best_settings

DATASETS = flags.DEFINE_list("datasets", "basic-generated,bg-rand-generated", "Names or files.")
DATA_DIR = flags.DEFINE_string("data_dir", None, DATA_DIR_HELP)
WORKDIR = flags.DEFINE_string("workdir", "runs/distances", "Directory for tables and checkpoints.")
LEARNING_RATES = flags.DEFINE_list(
    "learning_rate", "0.005,0.05", "Learning rates for every setting."
)
HIDDEN = flags.DEFINE_integer("hidden", 256, "Hidden units.")
EPOCHS = flags.DEFINE_integer("epochs", 15, "Epochs per run.")
SEEDS = flags.DEFINE_integer("seeds", 1, "Seeds per setting.")

VARIANTS: dict[str, dict[str, Any]] = {
    "plain": {"lam": math.inf},
    "cross_entropy": {"distance": "cross_entropy", "lam": (100, 10)},
    "cross_entropy, gradient stopped": {
        "distance": "cross_entropy",
        "stop_gradient": True,
        "lam": 10,
    },
    "kl": {"distance": "kl", "lam": (100, 10, 1)},
    "squared": {"distance": "squared", "lam": 1},
    "normalized": {"distance": "normalized", "lam": 0.03},
    "contractive": {"method": "contractive", "lam": 10},
}
METRICS = ["valid_error", "test_error", "corrupted_test_error", "code_shift", "live_units"]


def format_summary(runs: pd.DataFrame) -> str:
    """Returns a Markdown table for each dataset in `runs`, at each setting's best learning rate."""
    best_rates = select_best_settings(
        runs, "valid_error", ["dataset", "variant", "lam"], ["learning_rate"]
    )
    return "\n".join(
        f"## {name}\n\n"
        + compare_conditions(best_runs, ["variant", "lam", "learning_rate"], METRICS).to_markdown()
        for name, best_runs in runs.merge(best_rates).groupby("dataset", sort=False)
    )


def main() -> None:
    workdir, rows = parse_local_path(WORKDIR.value), []
    shared_settings: Any = {"hidden": HIDDEN.value, "epochs": EPOCHS.value, "seeds": SEEDS.value}
    for name in DATASETS.value:
        data = dae_jax.load_dataset(name, data_dir=DATA_DIR.value)
        for index, (variant, settings) in enumerate(VARIANTS.items()):
            config = dae_jax.Config(
                learning_rate=list(map(float, LEARNING_RATES.value)), **shared_settings, **settings
            )
            with open_progress_bar(f"{data.name} {variant}") as progress:
                directory = workdir / f"{data.name}-{index}"
                result = dae_jax.train(data, config, workdir=directory, progress=progress)
            rows += [{"dataset": data.name, "variant": variant} | row for row in result.rows]
            tables.write_csv(workdir / "distances.csv", rows)
    write_text(workdir / "distances.md", summary := format_summary(pd.DataFrame(rows)))
    print(f"{summary}Wrote distances.csv and distances.md in {workdir}")


if __name__ == "__main__":
    run_binary(main)
