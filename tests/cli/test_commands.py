import contextlib
import json

import numpy as np
import pandas as pd
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from dae_jax import load_model
from dae_jax.cli import common
from dae_jax.cli.main import main
from dae_jax.estimators import DenoisingClassifier


def run_command(command, **flags):
    return main([command, *(f"--{name}={value}" for name, value in flags.items())])


def read_csv_as_strings(path, **options):
    return pd.read_csv(path, dtype=str, keep_default_na=False, **options)


@pytest.fixture(scope="module")
def image_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("image_run")
    assert run_command("train", hidden=32, epochs=20, lam="inf,10", seeds=2, workdir=directory) == 0
    return directory


@pytest.fixture(scope="module")
def table_directory(tmp_path_factory, table):
    directory = tmp_path_factory.mktemp("table")
    table.to_csv(data := directory / "t.csv", index=False)
    flags = {"data": data, "label": "Kind", "hidden": 32, "ensemble": 1}
    with (
        (directory / "stdout.txt").open("w", encoding="utf-8") as file,
        contextlib.redirect_stdout(file),
    ):
        assert run_command("train", **flags, workdir=directory / "run") == 0
    return directory


def test_train_prints_results_and_writes_listed_files(image_run, capsys):
    assert run_command("train", hidden=32, epochs=20, lam="inf,10", seeds=2, workdir=image_run) == 0
    output_text, results = capsys.readouterr().out, pd.read_csv(image_run / "results.csv")
    assert results[["seed", "lam"]].values.tolist() == [[0, np.inf], [0, 10], [1, np.inf], [1, 10]]
    baseline_errors = results.test_error[::2]
    assert f"{baseline_errors.mean():.2f} ± {12.7062 * baseline_errors.sem():.2f}" in output_text
    paired_differences = results.test_error[1::2].to_numpy() - baseline_errors
    expected = f"{paired_differences.mean():+.2f} ± {12.7062 * paired_differences.sem():.2f}"
    assert expected in output_text.split("Paired")[1]
    assert "raw input" in output_text and str(image_run / "model") in output_text
    for name in ("curves.csv", "curves.png", "filters.png", "reconstructions.png"):
        assert name in output_text and (image_run / name).stat().st_size > 1000
    assert json.loads((image_run / "config.json").read_text())["corruption"] == "mask"


def test_event_files_match_curves_csv(image_run):
    events = EventAccumulator(str(image_run / "tensorboard" / "seed=1,lam=10")).Reload()
    points = [(event.step, event.value) for event in events.Scalars("layer_1/valid_loss")]
    curve = pd.read_csv(image_run / "curves.csv").query("run == 3")
    np.testing.assert_allclose(points, curve[["epoch", "valid_loss"]], rtol=1e-6)


def test_each_output_format_has_one_row_per_input_row(image_run, digits, tmp_path, monkeypatch):
    monkeypatch.setattr(common, "_VALUES_PER_CHUNK", 10_000)
    np.save(tmp_path / "x.npy", digits.test.x)
    model = load_model(image_run)
    shared_flags = {"model": image_run / "model", "data": tmp_path / "x.npy"}
    for suffix, read_output in {
        "npy": np.load,
        "csv": pd.read_csv,
        "parquet": pd.read_parquet,
    }.items():
        assert run_command("encode", **shared_flags, output=tmp_path / f"o.{suffix}") == 0
        np.testing.assert_allclose(
            read_output(tmp_path / f"o.{suffix}"), model.encode(digits.test.x), 1e-6
        )
    assert run_command("denoise", **shared_flags, output=tmp_path / "o.npy") == 0
    assert np.abs(np.load(tmp_path / "o.npy") - digits.test.x).mean() < 3
    dataset_flags = {"model": image_run, "data": "digits", "split": "test"}
    assert run_command("predict", **dataset_flags, output=tmp_path / "o.npy") == 0
    error = 100 * np.mean(np.load(tmp_path / "o.npy") != digits.test.y)
    results = pd.read_csv(image_run / "results.csv").sort_values(["valid_error", "valid_loss"])
    assert error == pytest.approx(results.test_error.iloc[0])


def test_train_on_table_reports_column_types_and_imputation(table_directory):
    output_text = (table_directory / "stdout.txt").read_text(encoding="utf-8")
    for line in ("id: left out (identifier", "mass: numeric", "côte: 3 categories", "mean or mode"):
        assert line in output_text


def test_impute_changes_only_missing_values(table_directory, table, tmp_path):
    original_table = (
        read_csv_as_strings(table_directory / "t.csv")[::-1].reset_index(drop=True).iloc[:, ::-1]
    )
    original_table = original_table.rename(columns={"mass": " MASS"}).assign(extra="00123")
    original_table.loc[0, "côte"] = "unseen"
    original_table.to_csv(tmp_path / "new.csv", index=False, sep=";")
    paths = {"model": table_directory / "run", "data": tmp_path / "new.csv"}
    assert run_command("impute", **paths, output=tmp_path / "o.csv") == 0
    imputed_table, missing_mask = (
        read_csv_as_strings(tmp_path / "o.csv", sep=";"),
        original_table == "",
    )
    # A spreadsheet would evaluate the category "=1+1" as a formula.
    pd.testing.assert_frame_equal(
        imputed_table.mask(missing_mask), original_table.mask(missing_mask).replace("=1+1", "'=1+1")
    )
    class_index = original_table.kind.map({"ant": 0, "bee": 1, "007": 2})
    mass_errors = imputed_table[" MASS"].astype(float) - 5000 - 1000 * class_index
    assert mass_errors[missing_mask[" MASS"]].abs().max() < 200
    is_correct = imputed_table["côte"] == np.array(["été", "hiver", "'=1+1"])[class_index]
    assert is_correct[missing_mask["côte"]].all()


def test_predict_score_and_denoise_use_original_labels_and_units(table_directory, table, tmp_path):
    outlier_table = table.copy()
    outlier_table.loc[7, ["mass", "depth"]] = 7000, 0
    outlier_table.to_parquet(tmp_path / "outliers.parquet")
    shared_flags = {"model": table_directory / "run", "data": tmp_path / "outliers.parquet"}
    for command, output in [("predict", "p.csv"), ("score", "s.csv"), ("denoise", "d.parquet")]:
        assert run_command(command, **shared_flags, output=tmp_path / output) == 0
    predictions = read_csv_as_strings(tmp_path / "p.csv")
    assert list(predictions) == ["label", "p_007", "p_ant", "p_bee"]
    assert (predictions.label == table.kind).drop(7).all()
    classifier = DenoisingClassifier.load(table_directory / "run")
    assert (classifier.predict(outlier_table) == predictions.label).all()
    assert pd.read_csv(tmp_path / "s.csv").score.idxmax() == 7
    denoised_table = pd.read_parquet(tmp_path / "d.parquet")
    assert (
        denoised_table.id.tolist() == table.id.tolist()
        and (denoised_table.mass - table.mass).abs().mean() < 80
    )


def test_failure_in_later_chunk_preserves_existing_output(image_run, tmp_path, monkeypatch):
    monkeypatch.setattr(common, "_VALUES_PER_CHUNK", 1000)
    np.save(tmp_path / "x.npy", np.vstack([np.zeros((50, 64)), np.full(64, np.inf)]))
    (tmp_path / "o.csv").write_text("earlier")
    assert (
        run_command("encode", model=image_run, data=tmp_path / "x.npy", output=tmp_path / "o.csv")
        == 1
    )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["o.csv", "x.npy"]
    assert (tmp_path / "o.csv").read_text() == "earlier"


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("fit", "Unknown command 'fit'"),
        ("train --epoch=3", "did you mean --epochs?"),
        ("train --lam=big", "--lam takes numbers"),
        ("train --epochs=x", "--epochs"),
        ("train digits", "Unexpected argument"),
        ("train --data=absent.csv", "no file absent.csv"),
        ("train --label=y", "apply to tables"),
        ("train --workdir=gs://bucket/run", "is a URL"),
        ("train --data=s3://bucket/t.csv", "is a URL"),
        ("train --processes=2", "without coordinator"),
        ("encode --model=gs://bucket/m --data=x.npy --output=o.npy", "is a URL"),
        ("encode --model={model} --data=x.npy --output=gs://bucket/o.npy", "is a URL"),
        ("encode --data=x.npy --output=o.npy", "requires --model"),
        ("encode --model=. --data=x.npy --output=o.npy", "no model in"),
        ("encode --model={model} --data=x.npy --output=o.npy", "5 columns, but training had 64"),
        ("encode --model={model} --data=x.npy --output=./x.npy", "is the input"),
        ("encode --model={model} --data=x.npy --output=o.xlsx", "Unknown format"),
    ],
)
def test_invalid_input_prints_one_error_line(
    command_line, message, image_run, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", np.zeros((3, 5)))
    assert main(command_line.format(model=image_run).split()) == 1
    (output_text,) = capsys.readouterr().err.splitlines()
    assert message in output_text and [path.name for path in tmp_path.iterdir()] == ["x.npy"]


def test_help_lists_flags_without_importing_large_libraries(python, succeeds):
    script = """
import sys
from dae_jax.cli.main import main
main(["train", "--help"])
print([m for m in ("jax", "sklearn", "matplotlib", "tensorflow_datasets") if m in sys.modules])
"""
    output = succeeds(python("-c", script))
    assert "--[no]tied" in output and output.endswith("[]\n")
