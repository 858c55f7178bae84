from unittest import mock

import numpy as np
import pandas as pd
import pytest
from scipy.stats import false_discovery_control, ks_2samp

from dae_jax import Config, DaeError, fit_detector, load_model, save_model, train
from dae_jax.cli.main import main
from dae_jax.estimators import DenoisingDetector
from dae_jax.tasks.outliers.conformal import FDR, CalibrationScores, find_discoveries
from dae_jax.tasks.outliers.inference import Scorer


def generate_people(row_count, seed):
    rng = np.random.default_rng(seed)
    group, height = rng.integers(3, size=row_count), rng.normal(170, 9, row_count).round(1)
    return pd.DataFrame(
        {
            "id": [f"p{index:05d}" for index in range(row_count)],
            "height": height,
            "span": (height + rng.normal(0, 2, row_count)).round(1),
            "pay": (2000 + 1000 * group + rng.normal(0, 100, row_count)).round(),
            "grade": np.array(["junior", "senior", "chief"])[group],
            "pulse": np.where(
                rng.random(row_count) < 0.1, np.nan, rng.normal(70, 8, row_count).round()
            ),
        }
    )


@pytest.fixture(scope="module")
def typo_table():
    frame = generate_people(3000, 0)
    frame.loc[10, "span"] *= 10
    frame.loc[20, ["grade", "pay"]] = "junior", 9000
    frame.loc[30, "grade"] = "senoir"
    return frame


@pytest.fixture(scope="module")
def model(typo_table):
    return fit_detector(typo_table)


@pytest.fixture(scope="module")
def explanation(model, typo_table):
    return model.explain(typo_table.set_axis(typo_table.id), cells=True)


@pytest.fixture(scope="module")
def model_directory(model, tmp_path_factory):
    save_model(model, directory := tmp_path_factory.mktemp("tables") / "model")
    return directory


def test_p_values_are_ranks_and_discoveries_match_scipy():
    rng = np.random.default_rng(0)
    calibration = CalibrationScores.fit(np.arange(1, 100))
    np.testing.assert_allclose(
        calibration.compute_p_values([0, 50, 50.5, 99]), [1, 0.51, 0.5, 0.02]
    )
    assert (
        calibration.compute_threshold(0.05) == pytest.approx(95)
        and calibration.compute_p_values([1e4])[0] < 1e-3
    )
    for _ in range(20):
        p_values = rng.random(50) ** rng.uniform(1, 6)
        assert (find_discoveries(p_values, 0.2) == (false_discovery_control(p_values) <= 0.2)).all()


@pytest.mark.parametrize("outlier_count", [0, 1, 60])
def test_self_calibration_controls_false_discovery_rate(outlier_count):
    rng, false_fractions = np.random.default_rng(outlier_count), []
    for _ in range(50):
        scores = np.r_[rng.uniform(300, 400, outlier_count), rng.chisquare(8, 2000)]
        p_values = CalibrationScores.fit(scores).compute_p_values(scores)
        is_outlier = find_discoveries(p_values, 0.1)
        assert is_outlier[:outlier_count].all() and (np.diff(p_values[scores.argsort()]) <= 0).all()
        false_fractions.append(is_outlier[outlier_count:].sum() / max(1, is_outlier.sum()))
    assert np.mean(false_fractions) <= 0.1


def test_training_and_new_rows_have_equal_score_distributions(model, explanation):
    new_table = generate_people(3000, 1)
    scores, p_values = model.score(new_table), model.p_values(new_table)
    assert ks_2samp(explanation.score, scores).pvalue > 0.01
    assert 0.035 < (p_values <= 0.05).mean() < 0.065
    assert not find_discoveries(p_values, FDR).any()
    np.testing.assert_allclose(model.score(new_table[5:9]), scores[5:9], rtol=1e-6)
    assert (model.p_values(new_table.assign(span=np.nan, grade=None)) <= 0.05).mean() < 0.06


def test_explain_reports_column_and_expected_value_of_training_typos(explanation, typo_table):
    reasons = explanation[explanation.outlier].reason.to_dict()
    assert reasons.items() >= {("p00010", "span"), ("p00020", "pay")}
    assert explanation.outlier.sum() <= 4 and explanation.reason.iloc[30] == "grade"
    assert explanation.span_expected.iloc[10] == pytest.approx(typo_table.height[10], abs=3)
    assert explanation.grade_expected.iloc[30] == generate_people(3000, 0).grade[30]
    totals = explanation.filter(like="_share").sum(axis=1)
    np.testing.assert_allclose(totals, explanation.score, rtol=1e-4)
    assert not explanation.pulse_share[typo_table.pulse.isna().to_numpy()].any()


def test_expected_value_is_independent_of_actual_value():
    # Without missing values, fitting and scoring need no imputation to be compiled.
    clean_table = generate_people(3000, 0)[:400].fillna({"pulse": 70})
    table = clean_table.assign(span=clean_table.span * np.where(clean_table.index < 2, 10, 1))
    table.loc[2:3, "height"] *= 10
    for seed in range(3):
        explanation = fit_detector(table, Config(seed=seed)).explain(table[:4], cells=True)
        np.testing.assert_allclose(explanation.span_expected[:2], clean_table.height[:2], atol=10)
        np.testing.assert_allclose(explanation.height_expected[2:], clean_table.span[2:4], atol=10)


def test_detector_ranks_clustered_outliers_above_inliers():
    x = np.random.default_rng(0).normal(size=(2000, 5))
    x[:100] = 5 + 0.1 * x[:100]
    scores = fit_detector(x).score(x)
    assert (scores[:100] > np.quantile(scores[100:], 0.9)).all()


def test_stored_detector_scores_and_rejects_imputation(model_directory, explanation, typo_table):
    detector = DenoisingDetector.load(model_directory)
    actual = detector.explain(typo_table.set_axis(typo_table.id))
    pd.testing.assert_frame_equal(actual, explanation[["score", "p_value", "outlier", "reason"]])
    assert ((detector.predict(typo_table) == -1) == (detector.p_values(typo_table) <= 0.01)).all()
    with pytest.raises(DaeError, match="only scores"):
        load_model(model_directory).impute(typo_table)
    with pytest.raises(DaeError, match="epochs has no effect"):
        fit_detector(typo_table, Config(epochs=3))


def test_score_command_fits_detector_and_reports_outliers(
    typo_table, model_directory, tmp_path, capsys
):
    typo_table.assign(id="=" + typo_table.id).to_csv(tmp_path / "t.csv", index=False)
    command = ["score", f"--data={tmp_path}/t.csv"]
    assert main([*command, f"--output={tmp_path}/s.csv", "--keep=ID"]) == 0
    assert f"Row 11, id =p00010: span is {typo_table.span[10]}, where 1" in capsys.readouterr().out
    output_table = pd.read_csv(tmp_path / "s.csv")
    assert list(output_table) == ["id", "score", "p_value", "outlier", "reason"]
    assert output_table.id[10] == "'=p00010" and output_table.outlier[10]
    assert main([*command, f"--output={tmp_path}/s.npy", f"--model={model_directory}"]) == 0
    np.testing.assert_allclose(np.load(tmp_path / "s.npy"), output_table.score)
    for flag, expected_message in [
        ("--fdr=5", "below 1"),
        ("--keep=name", "no column"),
        ("--map=m.png", "cells"),
    ]:
        assert main([*command, f"--output={tmp_path}/bad.csv", flag]) == 1
        assert expected_message in capsys.readouterr().err and not (tmp_path / "bad.csv").exists()


def test_network_score_map_locates_corrupted_pixels(digits, tmp_path):
    model = train(digits.train.x, Config(hidden=64, epochs=30)).model
    save_model(model, tmp_path / "model")
    images = np.array(digits.test.x)
    images[3, 3:5, 0] = images.max()
    np.save(tmp_path / "x.npy", images)
    command = ["score", f"--model={tmp_path}/model", f"--data={tmp_path}/x.npy"]
    for name in ("map.npy", "map.png"):
        assert main([*command, f"--output={tmp_path}/s.csv", f"--map={tmp_path / name}"]) == 0
    attributions, table = np.load(tmp_path / "map.npy"), pd.read_csv(tmp_path / "s.csv")
    np.testing.assert_allclose(attributions.sum((1, 2)), table.score, rtol=1e-4)
    assert attributions[3, 3:5, 0].sum() > 0.5 * table.score[3] and table.p_value[3] < 0.02
    assert (tmp_path / "map.png").stat().st_size > 1000


def test_model_without_validation_rows_has_no_p_values(digits):
    model = train(digits.train.x, Config(hidden=64, epochs=1, valid_size=0)).model
    assert model.explain(digits.test.x)[["p_value", "outlier"]].isna().all(axis=None)
    with pytest.raises(DaeError, match="valid_size"):
        model.p_values(digits.test.x)


def test_score_command_omits_expected_value_equal_to_actual(typo_table, tmp_path, capsys):
    typo_table.to_csv(tmp_path / "t.csv", index=False)
    command = ["score", f"--data={tmp_path}/t.csv"]
    row = typo_table.loc[10].to_dict() | {"pay": 2000.0}
    with mock.patch.object(
        Scorer, "compute_expected_values", autospec=True
    ) as expected_values_mock:
        expected_values_mock.side_effect = lambda scorer: pd.DataFrame([row] * len(scorer.rows))
        assert main([*command, f"--output={tmp_path}/s.csv"]) == 0
    stdout, span = capsys.readouterr().out, f"span is {typo_table.span[10]}"
    assert f"{span}, the likeliest value" in stdout and f"{span}, where" not in stdout
    assert "pay is 9000.0, where 2000 was" in stdout


def test_model_without_numeric_columns_is_saved_and_loaded(table, tmp_path):
    categories = table[["côte", "kind"]]
    model = fit_detector(categories)
    save_model(model, tmp_path / "model")
    loaded_model = load_model(tmp_path / "model")
    np.testing.assert_array_equal(loaded_model.score(categories), model.score(categories))
