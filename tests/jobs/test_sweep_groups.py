"""Tests sweeps over any setting, and work directories that gain runs."""

import dataclasses
import json
import math

import jax
import numpy as np
import pandas as pd
import pytest

from dae_jax import Config, DaeError, DivergedError, load_model, train
from dae_jax.cli.main import main
from dae_jax.cli.options import parse_sweep
from dae_jax.jobs.plan import Plan
from dae_jax.reporting import artifacts
from dae_jax.training import chunks, run_directory

CONFIG = Config(hidden=16, epochs=2)
TWO_SEEDS = dataclasses.replace(CONFIG, seeds=2)
SWEEP = {"corruption": ["mask", "gaussian"]}


@pytest.fixture(autouse=True)
def single_member_chunks(monkeypatch):
    """Trains one member at a time, so that all tests share a compiled step."""
    monkeypatch.setattr(chunks, "compute_chunk_size", lambda *_: 1)


@pytest.fixture
def no_artifacts(monkeypatch):
    monkeypatch.setattr(artifacts, "write_artifacts", lambda *_: [])


@pytest.fixture(scope="module")
def reference(digits):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chunks, "compute_chunk_size", lambda *_: 1)
        return train(digits, TWO_SEEDS, sweep=SWEEP, keep_models=True)


def train_and_list_new_runs(data, config, names, **options):
    """Returns the result of `train`, and the values of `names` in each run that it trained."""
    points = []
    result = train(data, config, on_metrics=points.append, **options)
    runs = {tuple(point.settings.get(name) for name in names) for point in points}
    return result, runs


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_group_equals_separate_run_under_the_same_protocol(digits, reference):
    assert [(row["corruption"], row["seed"]) for row in reference.rows] == [
        ("mask", 0), ("mask", 1), ("gaussian", 0), ("gaussian", 1),
    ]  # fmt: skip
    assert {(row["eval_corruption"], row["eval_noise"]) for row in reference.rows} == {
        ("mask", 0.3)
    }
    config = dataclasses.replace(CONFIG, corruption="gaussian", seed=1, eval_corruption="mask")
    expected = train(digits, config)
    for name in ("test_error", "corrupted_test_error", "valid_loss"):
        assert reference.rows[3][name] == expected.rows[0][name]
    jax.tree.map(np.testing.assert_array_equal, reference.models[3].params, expected.model.params)
    assert reference.best == np.argmin([row["valid_error"] for row in reference.rows])
    assert reference.model is reference.models[reference.best]


def test_result_has_short_repr_frame_and_html(reference):
    best_row = reference.rows[reference.best]
    best_settings = f"corruption={best_row['corruption']}, seed={best_row['seed']}"
    assert repr(reference) == f"<Result of 4 runs; best: {best_settings}>"
    assert reference.to_frame().test_error.tolist() == [row["test_error"] for row in reference.rows]
    assert "<table" in reference._repr_html_() and "gaussian" in reference._repr_html_()


@pytest.mark.usefixtures("no_artifacts")
def test_added_seeds_and_groups_train_only_new_runs(digits, reference, tmp_path):
    names, options = ("corruption", "seed"), {"workdir": tmp_path}
    train(digits, dataclasses.replace(CONFIG, seed=1), **options)
    _, runs = train_and_list_new_runs(digits, TWO_SEEDS, names, sweep=SWEEP, **options)
    assert runs == {("mask", 0), ("gaussian", 0), ("gaussian", 1)}
    result, runs = train_and_list_new_runs(digits, TWO_SEEDS, names, sweep=SWEEP, **options)
    assert not runs
    assert (result.rows, result.curves) == (reference.rows, reference.curves)
    jax.tree.map(np.testing.assert_array_equal, result.model.params, reference.model.params)
    reversed_sweep = {"corruption": ["gaussian", "mask"]}
    result, runs = train_and_list_new_runs(
        digits, TWO_SEEDS, names, sweep=reversed_sweep, **options
    )
    assert not runs and result.rows == reference.rows[2:] + reference.rows[:2]

    original_files = read_files(tmp_path)
    for config, sweep, message in [
        (TWO_SEEDS, {}, "groups/1 holds a different run .corruption was gaussian"),
        (CONFIG, SWEEP, "seeds was 2, and is now 1"),
        (TWO_SEEDS, {"corruption": ["gaussian", "salt_pepper"]}, "corruption was mask"),
    ]:
        with pytest.raises(DaeError, match=message):
            train(digits, config, sweep=sweep, **options)
    with pytest.raises(DaeError, match="keep_models was False"):
        train(digits, TWO_SEEDS, sweep=SWEEP, keep_models=True, **options)
    assert read_files(tmp_path) == original_files


@pytest.mark.usefixtures("no_artifacts")
def test_added_vectorized_values_equal_one_sweep(digits, tmp_path):
    config = dataclasses.replace(CONFIG, finetune_epochs=1, dropout=0.2)
    train(digits, config, workdir=tmp_path)
    config = dataclasses.replace(config, lam=[10, math.inf], dropout=[0, 0.2])
    result, runs = train_and_list_new_runs(digits, config, ("lam", "dropout"), workdir=tmp_path)
    assert {run for run in runs if run[1] is not None} == {(10, 0), (10, 0.2), (math.inf, 0)}
    assert result.rows == train(digits, config).rows


@pytest.mark.usefixtures("no_artifacts")
def test_group_without_successful_run_is_stored_and_extended(digits, tmp_path):
    with pytest.raises(DivergedError):
        train(digits, dataclasses.replace(CONFIG, learning_rate=1e30), workdir=tmp_path)
    config = dataclasses.replace(CONFIG, learning_rate=[1e30, 0.01])
    result, runs = train_and_list_new_runs(digits, config, ["learning_rate"], workdir=tmp_path)
    assert runs == {(0.01,)} and [row["status"] == "ok" for row in result.rows] == [False, True]


def store_config(data, config, directory):
    with Plan(data, config).get_job(0).lock_directory(directory):
        pass


def test_stored_group_is_matched_and_sets_the_protocol(digits, tmp_path):
    store_config(digits, Config(), tmp_path / "plain")
    plan = Plan(digits, Config(lam=[math.inf, 10]), sweep={"distance": ["kl", "squared"]})
    plan.assign_directories(tmp_path / "plain")
    assert plan.directories[0] == tmp_path / "plain"

    def scale_rows(key, x, level):
        return level * x

    store_config(digits, Config(corruption=scale_rows), tmp_path / "custom")
    plan = Plan(digits, Config(), sweep={"corruption": ["mask", scale_rows]})
    plan.assign_directories(tmp_path / "custom")
    assert plan.get_job(0).task.evaluation_protocol["eval_corruption"] is scale_rows

    store_config(digits, Config(method="contractive"), tmp_path / "noiseless")
    plan = Plan(digits, Config(), sweep={"method": ["contractive", "denoising"]})
    with pytest.raises(DaeError, match="evaluated without noise"):
        plan.assign_directories(tmp_path / "noiseless")


def test_changed_evaluation_function_is_a_different_run(digits, tmp_path):
    def make_config(scale):
        return Config(eval_corruption=lambda key, x, level: scale * x)

    store_config(digits, make_config(0.5), tmp_path)
    Plan(digits, make_config(0.5)).assign_directories(tmp_path)
    with pytest.raises(DaeError, match="code_fingerprint"):
        Plan(digits, make_config(0.6)).assign_directories(tmp_path)


def test_protocol_is_one_that_every_group_accepts(digits):
    plan = Plan(digits, Config(), sweep={"corruption": ["hide", "mask"]})
    assert plan.get_job(0).task.evaluation_protocol["eval_corruption"] == "mask"
    sweep = {"method": ["contractive", "denoising"]}
    plan = Plan(digits, Config(eval_corruption="gaussian"), sweep=sweep)
    assert plan.get_job(0).task.evaluation_protocol["eval_noise"] == 0.3


def test_zero_without_effect_adds_no_group(digits):
    sweep = {"architecture": ["dense", "residual"], "block_dropout": [0, 0.1]}
    labels = [tuple(group.labels.values()) for group in Plan(digits, Config(), sweep=sweep).groups]
    assert labels == [("dense", None), ("residual", 0), ("residual", 0.1)]


def test_groups_with_misleading_results_are_rejected(digits):
    with pytest.raises(DaeError, match="finetune_epochs=0 selects the default"):
        Plan(digits, Config(task="predict"), sweep={"finetune_epochs": [0, 2]})
    with pytest.raises(DaeError, match="scaling cannot be swept without labels"):
        Plan(digits.train.x, Config(), sweep={"scaling": ["shared", "columns"]})
    images = np.random.default_rng(0).random((20, 16, 16))
    with pytest.raises(DaeError, match="conv only denoises"):
        Plan(images, Config(), sweep={"architecture": ["dense", "conv"]})


def test_stack_cannot_gain_values_that_change_its_upper_layers(digits, tmp_path):
    config = Config(hidden=[16, 8], epochs=2, per_layer=[{}, {"noise": 0.1}], noise=0.3)
    store_config(digits, config, tmp_path)
    Plan(digits, dataclasses.replace(config, noise=[0.3, 0.1])).assign_directories(tmp_path)
    with pytest.raises(DaeError, match="upper_layers"):
        config = dataclasses.replace(config, noise=[0.3, 0.1], per_layer=())
        Plan(digits, config).assign_directories(tmp_path)


@pytest.mark.usefixtures("no_artifacts")
def test_interrupted_mixed_sweep_resumes_to_identical_rows(
    digits, reference, tmp_path, monkeypatch
):
    monkeypatch.setattr(run_directory, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(run_directory, "_INTERVAL_PER_SAVE_DURATION", 0)
    fractions, result = [0], None

    def interrupt_on_progress(activity, fraction):
        if fraction > fractions[-1]:
            fractions.append(fraction)
            raise KeyboardInterrupt

    while result is None:
        try:
            options = {"sweep": SWEEP, "workdir": tmp_path, "progress": interrupt_on_progress}
            result = train(digits, TWO_SEEDS, **options)
        except KeyboardInterrupt:
            pass
    assert fractions == [index / 8 for index in range(9)]
    assert (result.rows, result.curves) == (reference.rows, reference.curves)


def test_command_and_function_write_the_same_files(digits, reference, tmp_path, capsys):
    flags = ["--hidden=16", "--epochs=2", "--seeds=2", "--sweep=corruption=mask,gaussian"]
    command_path, function_path = tmp_path / "command", tmp_path / "function"
    flags += ["--keep_models", "--notensorboard", f"--workdir={command_path}"]
    assert main(["train", *flags]) == 0
    assert "the first of 2 groups: 4 runs in all" in capsys.readouterr().out
    train(digits, TWO_SEEDS, sweep=SWEEP, keep_models=True, workdir=function_path)
    names = {path.name for path in command_path.iterdir()}
    assert names == {path.name for path in function_path.iterdir()}
    assert names >= {"model", "curves.png", "comparison.tex"}
    for name in ("results.csv", "curves.csv", "sweep.json", "comparison.md"):
        assert (command_path / name).read_text() == (function_path / name).read_text()
    assert json.loads((command_path / "sweep.json").read_text())["swept_settings"] == ["corruption"]
    for path, model in zip(
        pd.read_csv(command_path / "results.csv").model, reference.models, strict=True
    ):
        saved_params = load_model(command_path / path).params
        jax.tree.map(np.testing.assert_array_equal, saved_params, model.params)


def test_option_is_dropped_only_in_groups_where_it_has_no_effect(digits):
    sweep = {"method": ["denoising", "contractive"], "corruption": ["mask", "gaussian"]}
    plan = Plan(digits, Config(noise=0.2), sweep=sweep)
    assert [(*group.labels.values(), group.config.noise) for group in plan.groups] == [
        ("denoising", "mask", (0.2,)),
        ("denoising", "gaussian", (0.2,)),
        ("contractive", None, None),
    ]
    assert plan.get_job(2).task.evaluation_protocol == plan.get_job(0).task.evaluation_protocol
    with pytest.raises(DaeError, match="distance has no effect"):
        Plan(digits, Config(), sweep={"distance": ["kl", "squared"]})


def test_functions_are_labelled_and_told_apart_by_their_code(digits, tmp_path):
    def make_distance(scale):
        return lambda noisy, clean: scale * abs(noisy.values - clean.values).sum(-1)

    config = Config(hidden=16, lam=10)
    with pytest.raises(DaeError, match="two values of distance named <lambda>"):
        Plan(digits, config, sweep={"distance": [make_distance(1), make_distance(2)]})
    store_config(digits, dataclasses.replace(config, distance=make_distance(2)), tmp_path)
    plan = Plan(digits, config, sweep={"distance": {"a": make_distance(1), "b": make_distance(2)}})
    plan.assign_directories(tmp_path)
    assert [group.labels["distance"] for group in plan.groups] == ["a", "b"]
    assert plan.directories == [tmp_path / "groups" / "1", tmp_path]


@pytest.mark.parametrize(
    ("sweep", "message"),
    [
        ({"hiden": [1, 2]}, "Unknown sweep setting 'hiden'"),
        (["hidden"], "takes a dict"),
        ({"seed": [1, 2]}, "set seed and seeds"),
        ({"valid_size": [10, 20]}, "changes the data"),
        ({"epochs": [1, 2]}, "both set and swept"),
        ({"corruption": "mask"}, "needs a list"),
        ({"corruption": []}, "needs a list"),
        ({"corruption": ["mask", "blur"]}, "With corruption=blur: Unknown corruption"),
        ({"batch_size": range(1, 1002)}, "1,001 combinations"),
    ],
)
def test_invalid_sweep_is_rejected_before_training(digits, sweep, message):
    with pytest.raises(DaeError, match=message):
        Plan(digits, CONFIG, sweep=sweep)


def test_sweep_flag_parses_each_value_type():
    arguments = ["hidden=64,256/128", "tied=true,False", "lam=inf,auto", "optimizer=adam, sgd"]
    assert parse_sweep(arguments) == {
        "hidden": [(64,), (256, 128)],
        "tied": [True, False],
        "lam": [math.inf, "auto"],
        "optimizer": ["adam", "sgd"],
    }
    for arguments in (["hidden=a"], ["hidden"], ["tied=maybe"], ["depth=1", "depth=2"]):
        with pytest.raises(DaeError, match="--sweep="):
            parse_sweep(arguments)
