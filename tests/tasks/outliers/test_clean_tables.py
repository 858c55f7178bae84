"""Tests that rare but correct values are not flagged as outliers or changed by `denoise`."""

import dataclasses
import shutil

import numpy as np
import pandas as pd
import pytest

from dae_jax import Config, fit_detector, load_model, save_model, train
from dae_jax.cli import common
from dae_jax.cli.main import main
from dae_jax.preprocessing.preprocessor import UNSEEN_CATEGORY
from dae_jax.serialization.migrations import add_missing_marginals
from dae_jax.tables.columns import Column
from dae_jax.tasks.imputation.decimal_shifts import RoundNumbers
from dae_jax.tasks.imputation.misspellings import correct_categories
from dae_jax.tasks.outliers.conformal import FDR, find_discoveries
from dae_jax.tasks.outliers.tails import Tails

ROW_COUNT = 1000


def generate_orders(seed):
    """Returns an error-free table sampled with `seed`. Its shape is the same for all seeds."""
    rng = np.random.default_rng(seed)
    temperature = rng.normal(15, 8, ROW_COUNT)
    regions = np.repeat(["north", "south", "island"], [600, 395, 5])
    return pd.DataFrame(
        {
            "temperature": temperature.round(1),
            "load": (70 + 2 * temperature + rng.normal(0, 1, ROW_COUNT)).round(1),
            "region": rng.permutation(regions),
            "income": rng.lognormal(10, 1.2, ROW_COUNT).round(),
            "fraud": rng.permutation(np.arange(ROW_COUNT) < 8).astype(int),
            "change": rng.standard_t(3, ROW_COUNT).round(3),
            "refund": (rng.exponential(50, ROW_COUNT) * (rng.random(ROW_COUNT) < 0.03)).round(2),
        }
    )


def find_outliers(model, table):
    return np.flatnonzero(find_discoveries(model.p_values(table), FDR)).tolist()


def inject_typos(table):
    """Returns `table` with gross errors in rows 1 and 2, and inconsistent values in row 3."""
    table = table.copy()
    table.loc[1, "load"] *= 10
    table.loc[2, "fraud"] = 10
    table.loc[3, ["temperature", "load"]] = 30, 70
    return table


@pytest.fixture(scope="module")
def model():
    return train(generate_orders(0), Config(task="impute")).model


@pytest.fixture(scope="module")
def detector():
    return fit_detector(generate_orders(0))


@pytest.fixture(scope="module")
def model_directory(model, tmp_path_factory):
    save_model(model, directory := tmp_path_factory.mktemp("orders") / "model")
    return directory


def test_score_marks_typos_and_few_clean_tables(detector):
    false_positive_flags = []
    for seed in range(7):
        training_table, new_table = generate_orders(seed), generate_orders(100 + seed)
        fitted_detector = fit_detector(training_table) if seed else detector
        false_positive_flags += [
            bool(find_outliers(fitted_detector, table)) for table in (training_table, new_table)
        ]
        p_values = fitted_detector.p_values(inject_typos(new_table))
        assert find_discoveries(p_values, FDR)[[1, 2]].all() and p_values[3] < 0.005
    assert np.mean(false_positive_flags) <= 0.15


def test_score_marks_training_typos_but_not_rare_flags():
    table = inject_typos(generate_orders(0))
    assert find_outliers(fit_detector(table), table) == [1, 2]


# This test is the first to use the `model` fixture, which trains faster with compiler
# optimizations.
@pytest.mark.optimized
def test_network_score_ranks_typos_first_and_marks_no_rare_value(model):
    table = generate_orders(101)
    assert model.detector is None and find_outliers(model, table) == []
    # Without tail weighting, a `fraud` value of 1, which is ten standard deviations from the mean,
    # would add about 100 to the score.
    assert model.score(table)[table.fraud == 1].max() < 20
    assert set(model.score(inject_typos(table)).argsort()[-2:]) == {1, 2}


def test_scores_are_invariant_to_column_order(detector):
    table = generate_orders(0)
    expected_table = detector.explain(table, cells=True)
    reordered_table = table[table.columns[::-1]]
    actual_table = fit_detector(reordered_table).explain(reordered_table, cells=True)
    pd.testing.assert_frame_equal(actual_table[expected_table.columns], expected_table, rtol=1e-6)


def test_denoise_preserves_clean_values_and_flags(model):
    table = pd.concat(map(generate_orders, range(100, 104)), ignore_index=True)
    change_mask = model.denoise(table) != table
    assert change_mask.to_numpy().mean() <= 0.0005
    assert not change_mask[["fraud", "region"]].any(axis=None)


@pytest.mark.parametrize("has_marginals", [True, False], ids=["format_4", "format_3"])
def test_denoise_replaces_only_typos(model, has_marginals):
    if not has_marginals:
        model = add_missing_marginals(dataclasses.replace(model, marginals=None))
    clean_table = generate_orders(100).sort_values("fraud", ascending=False, ignore_index=True)[:20]
    table = inject_typos(clean_table).drop(3)
    table.loc[4, ["temperature", "region"]] = clean_table.temperature[4], "islnad"
    denoised_table = model.denoise(table)
    change_mask = (denoised_table != table).stack()
    assert change_mask[change_mask].index.tolist() == [(1, "load"), (2, "fraud"), (4, "region")]
    assert denoised_table.load[1] == pytest.approx(clean_table.load[1], abs=5)
    assert (denoised_table.fraud[2], denoised_table.region[4]) == (0, "island")


def test_denoise_detects_decimal_shifts_within_the_column_range(model):
    clean_table = generate_orders(100).query("25_000 < income < 60_000")
    table = clean_table.assign(income=10 * clean_table.income)
    marginals = model.marginals._replace(round_numbers=None)
    baseline_model = dataclasses.replace(model, marginals=marginals).unchecked()
    assert (baseline_model.denoise(table).income == table.income).all()
    # `income` is independent of the other columns and long-tailed, so few of its decimal shifts are
    # identifiable.
    assert (model.unchecked().denoise(table).income != table.income).mean() > 0.04


def test_shift_candidates_are_round_numbers_that_did_not_recur():
    training_values = np.array([[1, 0.25], [10, 1.5], [10, 2.75], [20, np.nan], [3, 0]], np.float32)
    round_numbers = RoundNumbers.fit(training_values.astype(float))
    np.testing.assert_allclose(round_numbers.resolution, [1, 0.01])
    np.testing.assert_allclose(round_numbers.fraction, [3 / 5, 1 / 3])
    query_values = np.array([[10, 2.7], [20, 2.75], [21, 0], [-30, np.nan]], np.float32)
    expected_mask = [[False, True], [True, False], [False, False], [True, False]]
    assert round_numbers.find_candidates(query_values.astype(float)).tolist() == expected_mask


def test_denoise_command_writes_every_change(model_directory, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(common, "_VALUES_PER_CHUNK", 1000)
    table = generate_orders(100)[:40].assign(fraud=0, change=0.5)
    table.loc[:29, "load"] = 5000
    table.loc[35, "region"] = None
    table.to_csv(tmp_path / "in.csv", index=False)
    command = ["denoise", f"--model={model_directory}", f"--output={tmp_path}/out.csv"]
    command.append("--nocheck_inputs")
    assert main([*command, f"--data={tmp_path}/in.csv"]) == 0
    stdout, path = capsys.readouterr().out, tmp_path / "out.changes.csv"
    assert "replaced 30 and imputed 1" in stdout and str(path) in stdout
    input_table, output_table, changes = (
        pd.read_csv(tmp_path / name, dtype=str, keep_default_na=False)
        for name in ("in.csv", "out.csv", path.name)
    )
    assert list(changes) == ["row", "column", "old_value", "new_value"]
    assert changes.to_numpy().tolist() == [
        [
            str(row + 1),
            input_table.columns[index],
            input_table.iat[row, index],
            output_table.iat[row, index],
        ]
        for row, index in np.argwhere(input_table != output_table)
    ]

    output_table.to_csv(tmp_path / "in.csv", index=False)
    assert main([*command, f"--data={tmp_path}/in.csv"]) == 0
    assert path.read_text() == "row,column,old_value,new_value\n"

    shutil.copy(tmp_path / "in.csv", path)
    assert main([*command, f"--data={path}"]) == 1 and "is the input" in capsys.readouterr().err
    assert path.read_bytes() == (tmp_path / "in.csv").read_bytes()


def test_marginals_round_trip_through_storage(model, model_directory):
    np.testing.assert_equal(load_model(model_directory).marginals, model.marginals)


@pytest.mark.parametrize(
    ("counts", "expected"),
    [([50, 50, 50, 20], [1, np.nan, np.nan, np.nan, 3]), ([50, 50, 50, 1], [1, -1, -1, -1, 0])],
    ids=["closed_set", "open_set"],
)
def test_correct_categories_keeps_unseen_categories_if_training_has_rare_categories(
    counts, expected
):
    column = Column("city", ("Paris", "Lima", "Zone 1", "Parris"))
    series = pd.Series(["Limaa", "Oslo", "Zone 2", "Lira", "Parris"])
    codes = np.array([UNSEEN_CATEGORY] * 4 + [3], float)
    np.testing.assert_equal(correct_categories(column, series, codes, np.array(counts)), expected)


def test_tails_match_normal_distribution_despite_gross_errors():
    values = np.random.default_rng(0).normal(size=(20_000, 1))
    values[:20, 0] = 1000 + np.arange(20)
    queries = np.array([[-1.96], [1.96], [np.nan], [1000]])
    probabilities = Tails.fit(values).compute_probabilities(queries)[:, 0]
    np.testing.assert_allclose(probabilities[:3], [0.05, 0.05, 1], atol=0.005)
    assert probabilities[3] == 0
    # Twenty equal values are a point mass.
    values[:20] = 1000
    assert Tails.fit(values).compute_probabilities(queries)[3] == 1
