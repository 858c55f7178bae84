import dataclasses
import itertools
import json
import math

import numpy as np
import pandas as pd
import pytest
import scipy.stats

from dae_jax.cli.main import main
from dae_jax.errors import DaeError
from dae_jax.reporting.comparison import RunTable, compare_runs
from dae_jax.reporting.conditions import read_run_table
from dae_jax.reporting.tables import apply_holm_correction

LAMS = [math.inf, 10.0, 1.0]


def make_table(seeds=range(4), metrics=("test_error",), settings=None, name="", **sweep):
    """Returns a table of random metrics, which depend only on the seed and the condition index."""
    rows = [
        {"seed": seed, **dict(zip(sweep, values, strict=True)), "status": "ok"}
        | dict(
            zip(
                metrics,
                np.random.default_rng([index, seed]).normal(9 + index % 7, 1, 20),
                strict=False,
            )
        )
        for index, values in enumerate(itertools.product(*sweep.values()))
        for seed in seeds
    ]
    stored = {"hidden": [64], "corruption": "mask", "eval_noise": 0.3, "given": ["hidden"]}
    return RunTable(pd.DataFrame(rows), list(sweep), stored | (settings or {}), "abc", name)


def write_workdir(directory, table, has_sweep_file=True):
    directory.mkdir()
    table.frame.to_csv(directory / "results.csv", index=False, float_format="%.10g")
    (directory / "config.json").write_text(json.dumps(table.settings | {"data_fingerprint": "f"}))
    if has_sweep_file:
        sweep = {"swept_settings": table.swept_settings, "data_id": table.data_id}
        (directory / "sweep.json").write_text(json.dumps(sweep))
    return str(directory)


def test_statistics_match_scipy_and_pair_by_seed():
    table = make_table(lam=LAMS)
    errors = table.frame.test_error.to_numpy().reshape(3, 4).copy()
    table.frame.loc[5, "status"] = "collapsed"
    table = dataclasses.replace(
        table, frame=table.frame.iloc[[0, 1, 2, 3, 7, 6, 5, 4, 9, 8, 11, 10]]
    )
    comparison = compare_runs([table])
    frame = comparison.to_frame()
    assert frame.lam.tolist() == LAMS
    assert (frame.run_count.tolist(), frame.failed_count.tolist()) == ([4, 4, 4], [0, 1, 0])
    for index, seeds in ((1, [0, 2, 3]), (2, [0, 1, 2, 3])):
        row, values = frame.iloc[index], errors[index, seeds]
        expected = scipy.stats.ttest_rel(values, errors[0, seeds])
        signs = np.array([-1, 1])
        assert row.p_value == pytest.approx(expected.pvalue)
        interval = row.difference + signs * row.difference_half_width
        np.testing.assert_allclose(interval, expected.confidence_interval())
        expected_interval = scipy.stats.ttest_1samp(values, 0).confidence_interval()
        np.testing.assert_allclose(row["mean"] + signs * row.half_width, expected_interval)
    smaller, larger = sorted(frame.p_value[1:])
    expected_p_values = np.minimum(1, [2 * smaller, max(2 * smaller, larger)])
    np.testing.assert_allclose(sorted(frame.holm_p_value[1:]), expected_p_values)
    assert all(text in repr(comparison) for text in ("1 collapsed", "(n=3)", "all 2 tests"))


def test_holm_correction_matches_hand_computation():
    # In ascending order: 5 × 0.005, 4 × 0.01, 3 × 0.012 (raised to 0.04), 2 × 0.6 and 0.7 (both 1).
    adjusted = apply_holm_correction([0.012, 0.7, 0.005, 0.6, 0.01])
    np.testing.assert_allclose(adjusted, [0.04, 1, 0.025, 1, 0.04])


def test_baseline_differs_only_in_the_named_settings():
    table = make_table(hidden=["64", "256/128"], lam=[10, math.inf])
    table.frame["learning_rate"] = table.frame.hidden.map({"64": 0.1, "256/128": 0.01})
    comparison = compare_runs([table], baseline={"lam": math.inf})
    frame = comparison.to_frame()
    assert frame.baseline.tolist() == ["hidden=64, lam=inf", "", "hidden=256/128, lam=inf", ""]
    assert frame.difference[2] == pytest.approx(frame["mean"][2] - frame["mean"][3])
    assert "also vary: learning_rate" in repr(comparison)
    frame = compare_runs([table], baseline={"hidden": (256, 128)}).to_frame()
    assert frame.pair_count.tolist() == [4, 4, 0, 0]
    for baseline, message in (({"lam": 3}, "use one of 10, inf"), ({"tied": 1}, "not by tied")):
        with pytest.raises(DaeError, match=message):
            compare_runs([table], baseline=baseline)


def test_inapplicable_setting_is_distinct_from_none(tmp_path):
    table = make_table(corruption=[None, "None", "none"])
    table.frame["method"] = np.repeat(["contractive", "denoising", "denoising"], 4)
    table = dataclasses.replace(table, swept_settings=["method", "corruption"])
    table = read_run_table(write_workdir(tmp_path / "run", table))
    frame = compare_runs([table], baseline={"method": "contractive"}).to_frame()
    assert frame.corruption.fillna("").tolist() == ["", "None", "none"]
    assert frame.baseline.tolist() == ["", "method=contractive", "method=contractive"]


def test_tables_pool_without_counting_a_run_twice():
    first, second = (make_table(range(x, x + 4), settings={"seed": x}, lam=LAMS) for x in (0, 2))
    expected = compare_runs([make_table(range(6), lam=LAMS)]).to_frame()
    pd.testing.assert_frame_equal(compare_runs([first, second, first]).to_frame(), expected)


def test_tables_are_labelled_by_settings_or_else_by_name():
    first = make_table(name="a", settings={"learning_rate": [0.1]})
    second = make_table(name="b", settings={"hidden": [256, 128], "learning_rate": [0.2]})
    frame = compare_runs([first, second]).to_frame()
    assert frame.hidden.tolist() == ["64", "256/128"] and "learning_rate" not in frame
    second = dataclasses.replace(first, name="b", frame=first.frame.assign(test_error=1.0))
    assert compare_runs([first, second]).to_frame().source.tolist() == ["a", "b"]
    tables = [make_table([i], settings={"code_fingerprint": x}, name=x) for i, x in enumerate("ab")]
    assert compare_runs(tables).to_frame().source.tolist() == ["a", "b"]


def test_incomparable_runs_are_refused():
    metrics = ("test_error", "corrupted_test_error", "valid_loss")
    table = make_table(metrics=metrics, name="a")
    with pytest.raises(DaeError, match=r"different data \(checksums abc and xyz\)"):
        compare_runs([table, dataclasses.replace(table, data_id="xyz")])
    for settings, metric, message in (
        ({"eval_noise": 0.5}, None, "eval_noise=0.3 in a.*eval_noise=0.5 in b.*such as test_error"),
        ({"corruption": "gaussian"}, None, "eval_corruption=gaussian"),
        ({"loss": "squared"}, "valid_loss", "loss=squared"),
        ({}, "typo", "Unknown metric 'typo'"),
    ):
        tables = [table, make_table(metrics=metrics, settings=settings, name="b")]
        with pytest.raises(DaeError, match=message):
            compare_runs(tables, metric)
        assert set(compare_runs(tables, "test_error").to_frame().metric) == {"test_error"}


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ("valid_loss valid_rmse valid_error test_error test_log_loss", "valid_error test_error"),
        ("valid_loss valid_rmse code_shift", "valid_rmse"),
        (
            "valid_rmse valid_rmse@mask:0.1 valid_rmse@mask:1",
            "valid_rmse@mask:0.1 valid_rmse@mask:1",
        ),
        ("train_loss", "train_loss"),
        ("valid_rmse impute_rmse", "impute_rmse"),
        ("noisy_psnr psnr ssim", "psnr ssim"),
    ],
)
def test_default_metrics_follow_the_task(columns, expected):
    frame = compare_runs([make_table(metrics=columns.split())]).to_frame()
    assert frame.metric.tolist() == expected.split()


@pytest.mark.filterwarnings("error")
def test_degenerate_sweeps_are_saved(tmp_path):
    table = make_table(lam=LAMS)
    constant_frame = table.frame.assign(test_error=np.repeat([0.0, 0.0, 1.0], 4))
    tables = {
        "constant": dataclasses.replace(table, frame=constant_frame),
        "diverged": dataclasses.replace(
            table, frame=table.frame.iloc[:, :2].assign(status="diverged")
        ),
        "losses": make_table(metrics=["valid_loss"], loss=["squared", "cross_entropy"]),
        "one seed": make_table([0], tied=[True, False]),
        "one condition": make_table(),
        "failed baseline": dataclasses.replace(
            table, frame=table.frame.assign(status=np.repeat(["diverged", "ok", "ok"], 4))
        ),
        "inapplicable": make_table([0], blank=[None, 0.1], tied=[None, True]),
        "same name": make_table(distance=["<lambda>", "<lambda>"]),
    }
    comparisons = {name: compare_runs([table]) for name, table in tables.items()}
    for name, comparison in comparisons.items():
        assert sorted(comparison.save(tmp_path)) == sorted(path.name for path in tmp_path.iterdir())
        assert comparison.to_frame().run_count.sum() == len(tables[name].frame)
        assert "nan" not in comparison._repr_html_()
    np.testing.assert_equal(
        comparisons["constant"].to_frame().holm_p_value.tolist(), [np.nan, 1, np.nan]
    )
    assert "12 diverged" in repr(comparisons["diverged"])
    assert "valid_loss is omitted" in repr(comparisons["losses"])


@pytest.mark.filterwarnings("ignore:Glyph")
def test_labels_stay_text(tmp_path):
    labels = [r"$\bad{$ 5%_&#", "=SUM(1)", "<b>*x*|</b>", "[λ]\n中"]
    comparison = compare_runs([make_table(distance=labels, lam=[math.inf])])
    comparison.save(tmp_path)  # Invalid mathtext would raise an exception.
    latex = comparison.to_latex()
    assert latex.isascii() and r"& $\infty$ &" in latex
    assert r"\$\textbackslash{}bad\{\$ 5\%\_\&\#" in latex and r"{[}$\lambda${]}" in latex
    assert r"&lt;b&gt;\*x\*\|&lt;/b&gt;" in comparison.to_markdown()
    assert "<b>" not in comparison._repr_html_()
    assert pd.read_csv(tmp_path / "comparison.csv").distance[1] == "'=SUM(1)"
    assert comparison.to_frame().distance.tolist() == labels


def test_plots_show_the_means_and_intervals():
    metrics = [f"valid_rmse@mask:{level}" for level in (0.1, 0.5)]
    comparison = compare_runs([make_table(metrics=metrics, lam=LAMS)])
    figures, frame = comparison.plot(), comparison.to_frame()
    (ax,) = figures["comparison_by_lam.png"].axes
    rows = frame[frame.metric == metrics[1]].sort_values("lam")
    np.testing.assert_allclose(ax.lines[0].get_ydata(), rows["mean"])
    lengths = [np.ptp(segment[:, 1]) for segment in ax.collections[0].get_segments()]
    np.testing.assert_allclose(lengths, 2 * rows.half_width)
    (ax,) = figures["comparison_by_corruption_level.png"].axes
    np.testing.assert_allclose(ax.lines[1].get_ydata(), frame["mean"][frame.lam == 10])


def test_command_reads_earlier_releases_and_protects_user_files(tmp_path, capsys):
    table = make_table(metrics=["psnr"], settings={"sigma": [15, 25]}, noise=[15, 25])
    run = write_workdir(tmp_path / "run", table, has_sweep_file=False)
    arguments = ["compare", run, "--baseline=sigma=25", f"--output={tmp_path}"]
    (tmp_path / "comparison.md").write_text("notes")
    assert main(arguments) == 1 and "did not write it" in capsys.readouterr().err
    assert (tmp_path / "comparison.md").read_text() == "notes"
    (tmp_path / "comparison.md").unlink()
    assert main(arguments) == main(arguments) == 0
    assert (tmp_path / "comparison.md").read_text(encoding="utf-8") in capsys.readouterr().out
    assert pd.read_csv(tmp_path / "comparison.csv").baseline[0] == "sigma=25"
    for arguments, message in (
        ([], "requires a work directory"),
        ([str(tmp_path)], "has no config.json"),
        ([run, "--baseline=inf"], "NAME=VALUE"),
    ):
        assert main(["compare", *arguments]) == 1 and message in capsys.readouterr().err


def test_command_does_not_import_jax(tmp_path, python, succeeds):
    run = write_workdir(tmp_path / "run", make_table(lam=LAMS))
    program = f"""import sys
from dae_jax.cli.main import main
assert main(["compare", "--help"]) == 0 and "pandas" not in sys.modules
assert main(["compare", {run!r}]) == 0 and not {{"jax", "matplotlib"}} & sys.modules.keys()"""
    assert "RUN [RUN ...]" in succeeds(python("-c", program))
