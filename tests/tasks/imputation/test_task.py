import copy
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy.stats import linregress
from scipy.stats import t as student_t
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline

from dae_jax import DaeError, load_model, pool
from dae_jax.cli.main import main
from dae_jax.estimators import DenoisingImputer
from dae_jax.model.binned import Binned, encode_piecewise_linear, fit_knots

pytestmark = pytest.mark.optimized


@pytest.fixture(scope="module")
def imputation_case():
    """Returns a nonlinear table, a copy with missing values, and an imputer fitted on the copy."""
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, 1500)
    expected_table = pd.DataFrame(
        {
            "x": x,
            "wave": np.sin(3 * x) + rng.normal(0, 0.05, len(x)),
            "money": np.exp(1.5 * x + rng.normal(0, 0.1, len(x))),
            "band": np.where(np.abs(x) < 1, "inner", "outer"),
        }
    )
    incomplete_table = expected_table.mask(
        (rng.random(expected_table.shape) < 0.2) & (expected_table.columns != "x")
    )
    return expected_table, incomplete_table, DenoisingImputer(epochs=30).fit(incomplete_table)


def test_imputer_recovers_nonlinear_and_skewed_columns(imputation_case):
    expected_table, incomplete_table, imputer = imputation_case
    imputed_table, missing_mask = imputer.transform(incomplete_table), incomplete_table.isna()
    pd.testing.assert_frame_equal(imputed_table.mask(missing_mask), incomplete_table)
    assert (imputed_table.wave - expected_table.wave)[missing_mask.wave].std() < 0.12
    assert (
        np.log(imputed_table.money / expected_table.money)[missing_mask.money].abs().median() < 0.2
    )
    assert (imputed_table.band == expected_table.band)[missing_mask.band].mean() > 0.96


def test_model_scores_and_corrects_values_from_other_columns(imputation_case, tmp_path, capsys):
    expected_table, _, imputer = imputation_case
    imputer.save(tmp_path)
    model, corrupted_table = load_model(tmp_path), expected_table.copy()
    corrupted_table.loc[7, "wave"] += 3
    assert model.score(corrupted_table).argmax() == 7
    corrupted_table.loc[expected_table.x.idxmax(), "x"] = 2000
    denoised_table = model.denoise(corrupted_table)
    assert denoised_table.x.max() < 2
    assert denoised_table.wave[7] == pytest.approx(expected_table.wave[7], abs=0.3)
    assert (denoised_table == expected_table).to_numpy().mean() > 0.99
    assert (model.decode(model.encode(expected_table)).wave - expected_table.wave).std() < 0.1

    subset = corrupted_table[:9].assign(
        money=corrupted_table.money[:9].mask(lambda series: series.index == 2)
    )
    subset.to_csv(path := tmp_path / "few.csv", index=False)
    assert main(["denoise", f"--model={tmp_path}", f"--data={path}", f"--output={path}.csv"]) == 0
    assert "Of 36 values, replaced 1 and imputed 1\n  Row 8: wave from" in capsys.readouterr().out


@pytest.mark.parametrize("container", ["default", "pandas", "polars"])
@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.table])
def test_transform_returns_columns_in_fitted_order(imputation_case, container, convert):
    _, incomplete_table, imputer = imputation_case
    expected_table = imputer.transform(incomplete_table[:50])
    imputer = copy.copy(imputer).set_output(transform=container)
    actual_table = imputer.transform(convert(incomplete_table[:50].iloc[:, ::-1]))
    pd.testing.assert_frame_equal(
        pa.table(actual_table).to_pandas(), expected_table, check_dtype=False
    )


def test_extra_column_is_kept_last_or_rejected_under_set_output(imputation_case):
    _, incomplete_table, imputer = imputation_case
    extended_table = incomplete_table[:50].assign(note="text").iloc[:, ::-1]
    assert list(imputer.transform(extended_table)) == [*incomplete_table, "note"]
    with pytest.raises(DaeError, match="'note' was not passed to fit"):
        copy.copy(imputer).set_output(transform="pandas").transform(extended_table)


def test_draws_are_joint_observed_values_with_true_variance(imputation_case):
    expected_table, _, imputer = imputation_case
    incomplete_table = expected_table.assign(x=np.nan, wave=np.nan, money=np.nan)
    first_draw, second_draw = imputer.sample(incomplete_table, 2)
    pd.testing.assert_frame_equal(first_draw, imputer.sample(incomplete_table, 2)[0])
    assert (first_draw.x != second_draw.x).mean() > 0.9 and (
        first_draw.band == expected_table.band
    ).all()
    assert first_draw.x.std() == pytest.approx(expected_table.x.std(), rel=0.1)
    # If `x` and `wave` were sampled independently, this difference would be about 1.
    assert (first_draw.wave - np.sin(3 * first_draw.x)).abs().median() < 0.25
    assert (
        np.abs(first_draw.money.to_numpy()[:, None] - expected_table.money.to_numpy()).min(1).max()
        < 1e-3
    )


def test_pooled_draws_recover_slope_with_larger_standard_error():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1000, 3)) @ [[1, 0.6, 0.3], [0, 0.8, 0.3], [0, 0, 0.9]]
    incomplete_table = np.where(rng.random(x.shape) < 0.3, np.nan, x)
    imputer = DenoisingImputer().fit(incomplete_table)
    fits = [linregress(draw[:, 0], draw[:, 1]) for draw in imputer.sample(incomplete_table, 20)]
    pooled_result = pool([fit.slope for fit in fits], [fit.stderr for fit in fits], 998).iloc[0]
    complete_fit, imputed_fit = (
        linregress(array[:, 0], array[:, 1]) for array in (x, imputer.transform(incomplete_table))
    )
    assert pooled_result.low < complete_fit.slope < pooled_result.high
    assert (
        1.2 < pooled_result.error / complete_fit.stderr < 1.9
        and imputed_fit.stderr < complete_fit.stderr
    )


def test_pool_matches_worked_example_of_rubins_rules():
    pooled_result = pool([[1.0], [2.0], [3.0]], [[1.0], [1.0], [1.0]]).iloc[0]
    # With m = 3 draws, the within-draw variance is 1 and the corrected between-draw variance is r =
    # 4/3. The total variance is 1 + r, and the degrees of freedom are (m − 1)(1 + 1/r)².
    assert (pooled_result.error**2, pooled_result.df) == pytest.approx((7 / 3, 2 * (7 / 4) ** 2))
    assert pooled_result.high - 2 == pytest.approx(
        student_t.ppf(0.975, 6.125) * pooled_result.error
    )
    assert pool([1.0, 2.0, 3.0], [1.0] * 3, df=10).df[0] == pytest.approx(
        1 / (1 / 6.125 + 91 / 330)
    )
    assert pool([5.0, 5.0], [1.0, 1.0]).high[0] == pytest.approx(5 + 1.959964)
    with pytest.raises(DaeError, match="two or more draws"):
        pool([1.0], [1.0])


def test_cli_concatenates_draws_with_draw_column(imputation_case, tmp_path, capsys):
    _, incomplete_table, imputer = imputation_case
    imputer.save(tmp_path / "model")
    incomplete_table.to_csv(tmp_path / "t.csv", index=False, sep=";")
    arguments = ["impute", f"--model={tmp_path}/model", f"--data={tmp_path}/t.csv", "--draws=3"]
    assert main([*arguments, f"--output={tmp_path}/o.csv"]) == 0
    assert f"Imputed {incomplete_table.isna().sum().sum():,} values" in capsys.readouterr().out
    stacked_draws = pd.read_csv(tmp_path / "o.csv", sep=";")
    assert list(stacked_draws) == ["draw", *incomplete_table] and not stacked_draws.isna().any(
        axis=None
    )
    assert stacked_draws.draw.tolist() == np.repeat([1, 2, 3], len(incomplete_table)).tolist()
    is_varying = stacked_draws.wave.to_numpy().reshape(3, -1).std(0) > 1e-9
    assert (
        is_varying[incomplete_table.wave.isna()].mean() > 0.9
        and not is_varying[incomplete_table.wave.notna()].any()
    )


def test_sample_rejects_model_without_distributions():
    model = load_model(pathlib.Path(__file__).parents[2] / "formats/1/model")
    with pytest.raises(DaeError, match="distribution for each value"):
        model.sample(np.zeros((1, 1)), 1)


@pytest.mark.slow
def test_imputer_works_in_sklearn_pipeline(imputation_case):
    expected_table, incomplete_table, _ = imputation_case
    # The imputer has the fixture's columns and network, so it shares its compiled training step.
    column_selector = make_column_transformer(("passthrough", ["x", "wave", "money"]))
    pipeline = make_pipeline(DenoisingImputer(epochs=15), column_selector, LinearRegression())
    pipeline.set_output(transform="pandas").fit(incomplete_table, expected_table.wave)
    assert pipeline.score(incomplete_table, expected_table.wave) > 0.95


def test_cli_trains_and_imputes_without_model(imputation_case, tmp_path, capsys):
    imputation_case[1].fillna({"wave": -999}).to_csv(tmp_path / "t.csv", index=False)
    arguments = [
        "impute",
        f"--data={tmp_path}/t.csv",
        f"--output={tmp_path}/o.csv",
        "--missing=-999",
    ]
    assert main([*arguments, "--epochs=20"]) == 0 and "'-999.0'" in capsys.readouterr().out
    assert (pd.read_csv(tmp_path / "o.csv").wave - imputation_case[0].wave).std() < 0.06
    assert main([*arguments, "--model=run", "--epochs=3"]) == 1
    assert "--epochs has no effect with --model" in capsys.readouterr().err


@pytest.mark.parametrize("seed", range(5))
def test_knots_are_observed_values_and_encode_losslessly(seed):
    rng = np.random.default_rng(seed)
    sample = np.column_stack(
        [
            rng.lognormal(0, 2, 300),
            rng.poisson(2, 300),
            rng.normal(size=300) * (rng.random(300) < 0.3),
            np.ones(300),
        ]
    ).astype(np.float32)
    knots = fit_knots(sample)
    assert all(
        set(column_knots) <= set(column.tolist())
        for column_knots, column in zip(knots, sample.T, strict=True)
    )
    reconstruction = np.array(knots)[:, 0] + (
        encode_piecewise_linear(knots, jnp.asarray(sample)) * np.diff(knots)
    ).sum(-1)
    np.testing.assert_allclose(reconstruction, sample, atol=1e-3)


def test_binned_loss_is_interpolated_cross_entropy_plus_squared_error():
    probabilities, likelihood = np.array([[0.5, 0.3, 0.2]]), Binned(((0.0, 1.0, 3.0),))
    expected_log_prob = 0.4 * (0.75 * np.log(0.3) + 0.25 * np.log(0.2)) - (0.9 - 1.5) ** 2 / 2
    assert jax.jit(likelihood.log_prob)(
        np.log(probabilities), np.array([1.5])
    ).item() == pytest.approx(expected_log_prob)
