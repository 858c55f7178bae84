import dataclasses

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge

from dae_jax import Config, DaeError, Dataset, Split, train
from dae_jax.jobs.job import Job
from dae_jax.jobs.plan import Plan
from dae_jax.model import corruptions
from dae_jax.pipeline import run_plan
from dae_jax.tasks.prediction.probe import PenaltyPath, fit_ridge_heads
from dae_jax.tasks.representation.corrupted_rows import corrupt_on_host, corrupt_split

MODEL = {"hidden": 16, "epochs": 8}
PROTOCOL = {"eval_corruption": ["mask", "gaussian"], "eval_noise": [0.5, 0]}
LABELS = ["mask:0.5", "mask:0", "gaussian:0.5", "gaussian:0"]


def read_corrupted_rows(job, split_name="test", index=0):
    condition = job.task.evaluation_spec.conditions[index]
    return corrupt_split(job.task.data, split_name, condition)


@pytest.fixture(scope="module")
def job_and_result(digits):
    result, job = run_plan(Plan(digits, Config(**MODEL, **PROTOCOL)))
    return job, result


def test_each_pair_has_columns_and_the_first_is_primary(job_and_result):
    job, result = job_and_result
    (row,) = result.rows
    assert (row["eval_corruption"], row["eval_noise"]) == ("mask", 0.5)
    assert job.task.evaluation_protocol == {name: tuple(x) for name, x in PROTOCOL.items()}
    metrics = "valid_loss valid_rmse code_shift corrupted_test_error tuned_corrupted_test_error"
    expected_names = {f"{metric}@{label}" for metric in metrics.split() for label in LABELS}
    assert {name for name in row if "@" in name} == expected_names
    assert all(row[metric] == row[f"{metric}@mask:0.5"] for metric in metrics.split())
    assert row["corrupted_test_error@mask:0"] == row["test_error"]


def test_corrupted_error_is_the_error_of_the_saved_model(job_and_result):
    job, result = job_and_result
    for index, label in enumerate(LABELS):
        test = read_corrupted_rows(job, index=index)
        labels = result.model.unchecked().predict(test.rows.source[test.rows.index])
        expected_error = 100 * np.mean(labels != test.labels)
        assert result.rows[0][f"corrupted_test_error@{label}"] == pytest.approx(expected_error)


def test_protocol_does_not_change_the_saved_model(digits, job_and_result):
    plain_result, result = train(digits, Config(**MODEL)), job_and_result[1]
    np.testing.assert_array_equal(
        plain_result.model.predict_proba(digits.test.x), result.model.predict_proba(digits.test.x)
    )
    (row,) = plain_result.rows
    assert (row["eval_corruption"], row["eval_noise"]) == ("mask", 0.3)
    assert not any("@" in name or "tuned" in name for name in row)
    assert plain_result.model.settings["eval_corruption"] is None


def test_valid_rmse_matches_numpy_and_diverged_rows_have_the_protocol(digits):
    config = Config(**MODEL, power=2, learning_rate=[0.01, 1e30])
    result, job = run_plan(Plan(digits.train.x, config))
    row, diverged_row = result.rows
    assert (diverged_row["status"], diverged_row["eval_corruption"]) == ("diverged", "mask")
    x = job.task.evaluator.sample
    noisy_x = corrupt_on_host(job.task.evaluation_spec.conditions[0].objective, x, 0.3)
    params = result.model.params["layers"][0]
    kernel, bias = (params["encoder"][name].astype(float) for name in ("kernel", "bias"))
    code = 1 / (1 + np.exp(-(noisy_x @ kernel + bias)))
    reconstruction = 1 / (1 + np.exp(-(code @ kernel.T + params["decoder"]["bias"])))
    expected_rmse = np.sqrt(np.mean((np.sqrt(reconstruction) - np.sqrt(x)) ** 2))
    assert row["valid_rmse"] == pytest.approx(expected_rmse, rel=1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {"seed": 5, "blank": 0.3, "clipped": 1.0, "corruption": "gaussian"},
        {"corruption": "salt_pepper", "noise": 0.1, "hidden": 5000},
        {"architecture": "ladder"},
        {"method": "rbm"},
    ],
)
def test_protocol_gives_other_models_the_same_inputs(digits, options):
    data = Dataset(digits.test, digits.train)
    first_job = Job(data, Config(corruption="gaussian", noise=0.4, blank=0.1))
    assert first_job.task.evaluation_protocol == {"eval_corruption": "gaussian", "eval_noise": 0.4}
    job = Job(data, Config(**options, **first_job.task.evaluation_protocol))
    expected_rows, rows = (read_corrupted_rows(item).rows for item in (first_job, job))
    expected = expected_rows.source[expected_rows.index]
    noise = (expected - digits.train.x.reshape(expected.shape)) / 16
    assert noise.std() == pytest.approx(0.4, rel=0.02)
    assert abs(np.corrcoef(noise[:512].ravel(), noise[512:1024].ravel())[0, 1]) < 0.03
    chunks = [rows.source[indices] for indices in np.array_split(rows.index, 7)[::-1]]
    np.testing.assert_array_equal(np.concatenate(chunks[::-1]), expected)


def test_validation_noise_is_independent_of_test_noise(job_and_result):
    job, noise = job_and_result[0], []
    for name in ("valid", "test"):
        rows = dataclasses.replace(read_corrupted_rows(job, name, 2).rows, transform=np.asarray)
        noise.append((rows.take() / 16 - getattr(job.task.data, name).rows.take())[:100].ravel())
    assert abs(np.corrcoef(*noise)[0, 1]) < 0.05


def test_single_values_are_recorded_as_scalars_and_functions_by_name(digits):
    def invert(key, x, level):
        return 1 - x

    config = Config(eval_corruption=["mask"], eval_noise=[0.3])
    assert config == Config(eval_corruption="mask", eval_noise=0.3)
    assert config.to_dict()["eval_noise"] == 0.3
    config = Config(eval_corruption=[corruptions.swap, invert, "gaussian"])
    conditions = Job(digits, config).task.evaluation_spec.conditions
    assert [item.label for item in conditions] == ["swap:0.3", "invert:0.3", "gaussian:0.3"]
    assert Config.from_dict(config.to_dict()).eval_corruption is None


def test_gaussian_level_is_not_limited_by_the_training_corruption(digits):
    job = Job(digits, Config(corruption="mask", eval_corruption="gaussian", eval_noise=2))
    assert job.task.evaluation_spec.conditions[0].label == "gaussian:2"


def test_table_model_is_evaluated_under_other_corruptions(table):
    data = Dataset(Split(table.drop(columns="kind"), table.kind))
    with pytest.raises(DaeError, match="eval_corruption cannot be added to categories"):
        Job(data, Config(eval_corruption="gaussian"))
    frame = pd.DataFrame({"a": list("xy") * 25, "b": list("uv") * 25})
    (row,) = train(frame, Config(epochs=1, ensemble=1, eval_corruption="swap", task="impute")).rows
    assert row["valid_loss"] > 0 and "valid_rmse" not in row


def test_penalty_search_extends_to_stronger_penalties_than_the_clean_search():
    # The second feature cancels the first one's noise, unless it is corrupted. Only a strong
    # penalty keeps its weight near 0.
    rng, row_count = np.random.default_rng(0), 60_000
    y, nuisance = rng.integers(2, size=row_count), rng.normal(size=row_count)
    x = np.column_stack([2 * y + nuisance, nuisance]).astype(np.float32)
    corrupted_x = x + np.float32([0, 10]) * rng.normal(size=x.shape).astype(np.float32)
    path = PenaltyPath(x[:50_000], y[:50_000], 2, (x[50_000:], y[50_000:]))
    clean_probe, tuned_probe = path.best_probe, path.tune_probe((corrupted_x[50_000:], y[50_000:]))
    assert path.best_probe is clean_probe and tuned_probe.c < 1e-4
    clean_error, tuned_error = (
        np.mean((corrupted_x @ probe.head["kernel"] + probe.head["bias"]).argmax(1) != y)
        for probe in (clean_probe, tuned_probe)
    )
    # The first feature alone has the error Φ(−1) = 0.159.
    assert clean_error > 0.4 and tuned_error < 0.2


def test_tuned_ridge_penalty_minimises_the_corrupted_error():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(400, 3))
    y, corrupted_x = x.sum(1), x + 2 * rng.normal(size=x.shape)
    _, head = fit_ridge_heads(x, y, None, [(corrupted_x, y)])
    min_error = min(
        np.mean((Ridge(penalty).fit(x, y).predict(corrupted_x) - y) ** 2)
        for penalty in np.logspace(0, 6, 40)
    )
    error = np.mean(((corrupted_x @ head["kernel"] + head["bias"])[:, 0] - y) ** 2)
    assert error == pytest.approx(min_error, rel=0.03)
