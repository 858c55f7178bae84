import math
import pathlib
import runpy
import types

import numpy as np
import pandas as pd
import pytest
from absl import flags
from sklearn.svm import SVC

import dae_jax
from dae_jax.cli import options, train
from dae_jax.jobs.job import Job
from dae_jax.jobs.plan import Plan
from experiments import columns, svm
from experiments.recipes import BEST_PRESETS, format_flags

RESULTS_DIRECTORY = pathlib.Path(__file__).parents[1] / "docs/results"


@pytest.mark.parametrize("budget", columns.BUDGETS.values(), ids=columns.BUDGETS)
def test_network_methods_have_equal_grid_sizes(budget):
    grid_sizes = {
        math.prod(
            map(len, columns.build_network_sweep("basic", method, budget, 10_000)[1].values())
        )
        for method in columns.METHODS[2:-1]
    }
    assert len(grid_sizes) == 1


def run_mocked_search(get_valid_error, method, digits, monkeypatch, tmp_path):
    """Returns the result of the hyperparameter search for `method` under the `cpu` budget.

    Training is mocked: `get_valid_error(width, row)` supplies the validation error of the run with
    hidden layers of `width` units and the settings in `row`, or NaN if that run diverges.
    """

    def simulate_training(dataset, config, sweep, **_):
        plan = Plan(dataset, config, sweep=sweep)
        (group,), spec = plan.groups, plan.get_job(0).spec
        rows = [
            group.labels | member._asdict() | finetune_settings._asdict()
            for member in spec.members
            for finetune_settings in spec.finetune_settings
        ]
        for row in rows:
            error = get_valid_error(group.config.hidden[0], row)
            # Test errors rank the settings in reverse order, and must not affect selection.
            metrics = {"status": "ok", "valid_error": error, "test_error": 100 - error}
            row |= {"status": "diverged"} if math.isnan(error) else metrics
        if all(row["status"] == "diverged" for row in rows):
            exception = dae_jax.DivergedError("Every run diverged")
            exception.rows = rows
            raise exception
        return types.SimpleNamespace(rows=rows)

    monkeypatch.setattr(dae_jax, "train", simulate_training)
    return columns.search_hyperparameters(digits, "basic", method, columns.BUDGETS["cpu"], tmp_path)


def test_search_widens_previous_best_run_and_breaks_ties_by_width(digits, monkeypatch, tmp_path):
    def get_valid_error(width, row):
        mismatch_count = (row["noise"] != 0.25) + (row["learning_rate"] != 0.02)
        return 1 + mismatch_count + (width == 1024 and row["finetune_learning_rate"] != 0.0015)

    result = run_mocked_search(get_valid_error, "sda-3", digits, monkeypatch, tmp_path)
    assert result["valid_error_by_setting"] == "2.00 1.00 3.00 2.00 2.00 1.00 2.00 1.00"
    assert result["settings"] == (
        "hidden=2048 epochs=160 lam=inf noise=0.25 learning_rate=0.02 "
        "finetune_learning_rate=0.00075 dropout=0.2"
    )


@pytest.mark.parametrize("method", columns.METHODS[2:-1])
def test_search_ignores_diverged_widening_round(method, digits, monkeypatch, tmp_path):
    def get_valid_error(width, _):
        return {512: 5, 1024: 4, 2048: math.nan}[width]

    result = run_mocked_search(get_valid_error, method, digits, monkeypatch, tmp_path)
    assert (result["tried"], result["test_error"]) == (8, 96)
    assert result["settings"].startswith("hidden=1024 ")


@pytest.mark.parametrize("name", BEST_PRESETS)
def test_documented_command_matches_preset(name):
    manual = (pathlib.Path(__file__).parents[1] / "docs/benchmark.md").read_text(encoding="utf-8")
    line = next(line for line in manual.splitlines() if f"dae train --data={name} " in line)
    assert f"`dae train --data={name} {format_flags(BEST_PRESETS[name])}`" in line


@pytest.mark.slow
def test_benchmark_runs_all_methods_and_resumes(tmp_path, python, succeeds):
    command = ["-m", "experiments.benchmark", "--budget=smoke", "--datasets=rect-generated"]
    succeeds(python(*command, f"--workdir={tmp_path}", "--methods=svm-rbf"))
    # Recomputing the result would overwrite this sentinel value.
    pd.read_csv(tmp_path / "benchmark.csv").assign(seconds=-1).to_csv(
        tmp_path / "benchmark.csv", index=False
    )
    succeeds(python(*command, f"--workdir={tmp_path}"))
    results = pd.read_csv(tmp_path / "benchmark.csv").set_index("method")
    assert len(results) == 9 and set(results.source) == {"generated"}
    errors_by_seed = [float(error) for error in results.test_error_by_seed["best"].split()]
    assert len(errors_by_seed) == 3
    assert results.test_error["best"] == pytest.approx(np.mean(errors_by_seed), abs=2e-3)
    assert (results.seconds["svm-rbf"], results.published["sda-3"]) == (-1, 1.99)
    error_rate = results.test_error / 100
    np.testing.assert_allclose(
        results.ci95, 196 * np.sqrt(error_rate * (1 - error_rate) / 600), atol=2e-3
    )
    assert f"**{results.test_error.min():.2f}" in (tmp_path / "benchmark.md").read_text()


@pytest.mark.slow
def test_fig4_adds_seeds_to_its_work_directory(tmp_path, python, succeeds):
    arguments = ["-m", "experiments.fig4_mnist", "--data=digits", "--hidden=8", "--epochs=2"]
    arguments += ["--lam=inf,10", f"--workdir={tmp_path / 'work'}", f"--output={tmp_path}"]
    succeeds(python(*arguments, "--seeds=1"))
    table_path = tmp_path / "mnist_lambda.csv"
    first_runs = pd.read_csv(table_path)
    output = succeeds(python(*arguments, "--seeds=2"))
    runs = pd.read_csv(table_path)
    pd.testing.assert_frame_equal(runs[:3], first_runs)
    assert runs[["seed", "lam", "learning_rate"]].values.tolist() == [
        [seed, lam, learning_rate]
        for seed in (0, 1)
        for lam, learning_rate in ((np.inf, 0.01), (10, 0.01), (np.inf, 0.03))
    ]
    assert runs.valid_loss.is_unique
    for metric in ("test_error", "tuned_corrupted_test_error"):
        plain_error, consistency_error, second_error = runs[metric].values.reshape(2, 3).mean(0)
        assert f"{consistency_error - plain_error:+.2f} ±" in output
        assert f"{consistency_error - second_error:+.2f} ±" in output

    original_bytes, process = table_path.read_bytes(), python(*arguments, "--seeds=2", "--epochs=3")
    assert "epochs was 2" in process.communicate()[0] and table_path.read_bytes() == original_bytes


@pytest.mark.parametrize(
    ("method", "expected"), [("rbm", None), ("contractive", None), ("denoising", "mask_exact")]
)
def test_stack_sets_corruption_only_for_denoising_method(method, expected, digits, monkeypatch):
    configs = []
    monkeypatch.setattr(flags, "FLAGS", flags.FlagValues())
    monkeypatch.setattr(
        train, "run_train_command", lambda values: configs.append(options.build_config(values))
    )
    stack = runpy.run_module("experiments.stack")
    flags.FLAGS(["stack", f"--method={method}"])
    stack["main"]()
    assert Job(digits, *configs).task.resolved.config.corruption == expected


@pytest.mark.parametrize("name", ["consistency", "distances"])
def test_committed_table_is_summary_of_committed_runs(name, monkeypatch):
    # The scripts define flags with equal names, which cannot all be in the global registry.
    for flag_type in ("string", "integer", "list"):
        monkeypatch.setattr(flags, f"DEFINE_{flag_type}", lambda *_: None)
    format_summary = runpy.run_module(f"experiments.{name}")["format_summary"]
    expected = (RESULTS_DIRECTORY / f"{name}.md").read_text(encoding="utf-8")
    assert format_summary(pd.read_csv(RESULTS_DIRECTORY / f"{name}.csv")) == expected


def test_precomputed_kernel_matches_sklearn_rbf(digits):
    x, x_test = (split.x.reshape(len(split), -1) / 16 for split in (digits.train, digits.test))
    reference_svm = SVC(C=0.3, gamma=2 / (2 * x[:1200].var(0).sum())).fit(x, digits.train.y)
    expected = 100 * (1 - reference_svm.score(x_test, digits.test.y))
    assert svm.search_hyperparameters(digits, "rbf", [2], [0.3])["test_error"] == pytest.approx(
        expected
    )
