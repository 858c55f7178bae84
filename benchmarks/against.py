"""Times dae-jax on each case of `benchmarks.speed`, alternating between two checkouts.

    git worktree add ../earlier COMMIT
    python -m benchmarks.against --other=../earlier

It needs the `benchmark` extra and MNIST, and takes about three minutes a round on two cores. A
ratio below 1 means that this checkout is faster.
"""

import json
import pathlib
import subprocess
import sys

import pandas as pd
from absl import flags

from dae_jax.cli.console import run_binary
from dae_jax.reporting import tables

OTHER_CHECKOUT = flags.DEFINE_string("other", None, "Path of the other checkout.", required=True)
ROUND_COUNT = flags.DEFINE_integer("rounds", 2, "Repetitions of each case per checkout.")
CASES = flags.DEFINE_list("cases", [], "The cases to run (default: all).")

# This script runs in each checkout and times its cases, without building or timing the baselines.
# `compare_timers` is named `compare` in older checkouts, so the script patches both names.
_WORKER_SCRIPT = """
import json, sys
from unittest import mock
import jax
from benchmarks import speed

def time_dae_jax(timers, *_, **__):
    for name, timer in timers.items():
        if name.startswith("dae"):
            yield {"who": name, "seconds": timer()}
        elif name == "LogisticRegression":
            yield {}

jax.config.update("jax_enable_compilation_cache", False)
speed.compare = speed.compare_timers = time_dae_jax
speed.torch_peer, speed.zip = mock.MagicMock(), lambda a, b, **_: zip(a, b)
for name in sys.argv[1:] or speed.CASES:
    for row in speed.CASES[name]():
        print(json.dumps({"case": name, "who": row["who"], "seconds": row["seconds"]}))
"""


def main() -> None:
    checkouts = {
        "other": pathlib.Path(OTHER_CHECKOUT.value),
        "this": pathlib.Path(__file__).parents[1],
    }
    rows = []
    for _ in range(ROUND_COUNT.value):
        for checkout_name, directory in checkouts.items():
            output = subprocess.check_output(
                [sys.executable, "-c", _WORKER_SCRIPT, *CASES.value], cwd=directory
            )
            rows += [json.loads(line) | {"side": checkout_name} for line in output.splitlines()]
    min_seconds = pd.DataFrame(rows).pivot_table(
        "seconds", ["case", "who"], "side", "min", sort=False
    )
    min_seconds = (
        min_seconds.assign(ratio=min_seconds["this"] / min_seconds["other"]).round(2).reset_index()
    )
    print(tables.format_markdown(min_seconds.to_dict("records")))


if __name__ == "__main__":
    run_binary(main)
