"""Tests that `impute` preserves observed values for each container and pair of file formats."""

import contextlib
import datetime
import itertools
import uuid
from decimal import Decimal
from unittest import mock

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dae_jax import Config, DaeError, GapsWarning, save_model, train
from dae_jax.cli.main import main
from dae_jax.estimators import DenoisingAutoencoder

# These tests cover only reading and writing, and the dense layer compiles fastest.
ROW_COUNT, FAST_CONFIG = 60, Config(architecture="dense", hidden=8, epochs=3)
FAST_FLAGS = "--hidden=8", "--epochs=3"
LARGE_INTEGERS = [2**60 + 1, 2**60 + 2, -(2**62) - 1]
TIMESTAMP = datetime.datetime(2026, 1, 1)
INPUT_COLUMNS = {
    "float64": ([0.1, 1 / 3, 2e-9, 7.25], "float64"),
    "float32": ([0.1, 1 / 3, 5.5], "float32"),
    "count": ([0, 1, 5, 9], "Int64"),
    "byte": ([0, 200, 7], "UInt8"),
    "long": (LARGE_INTEGERS, "Int64"),
    "flag": ([True, False], "boolean"),
    "word": (["NA", "null", "été", "None"], "string"),
    "codes": ([10, 20, 30], "category"),
    "long_codes": (LARGE_INTEGERS, "category"),
    "level": (["NA", "?", "high"], pd.CategoricalDtype(["high", "?", "NA"], ordered=True)),
    "price": ([Decimal("1.50"), Decimal("2.25"), Decimal("9.99")], object),
    "wait": ([datetime.timedelta(seconds=seconds) for seconds in (1, 90)], "timedelta64[us]"),
    "time": ([TIMESTAMP, TIMESTAMP.replace(hour=5)], "datetime64[us]"),
    "day": ([TIMESTAMP.date(), TIMESTAMP.date().replace(day=9)], object),
}
EXCLUDED_COLUMNS = {
    "month": (pd.period_range("2026-01", periods=3, freq="M"), "period[M]"),
    "blob": ([b"\xff", b"a"], object),
}
pytestmark = pytest.mark.filterwarnings("ignore::dae_jax.GapsWarning")


def make_incomplete_frame(seed):
    rng, columns = np.random.default_rng(seed), {}
    for name, (values, dtype) in (INPUT_COLUMNS | EXCLUDED_COLUMNS).items():
        items = [
            None if rng.random() < 0.2 else values[i % len(values)]
            for i in rng.permutation(ROW_COUNT)
        ]
        columns[name] = pd.Series(pd.Series(items, dtype=object), dtype=dtype)
    return pd.DataFrame(columns)


def run_train(data_path, run_directory, *flags, renders_figures=False):
    """Runs `dae train`. Rendering costs more than training, so it is skipped by default."""
    paths = f"--data={data_path}", f"--workdir={run_directory}"
    with contextlib.nullcontext() if renders_figures else mock.patch("dae_jax.plots.save_figure"):
        return main(["train", *paths, "--architecture=dense", "--notensorboard", *flags])


def run_impute(model_directory, data_path, output_path, *flags):
    paths = f"--model={model_directory}", f"--data={data_path}", f"--output={output_path}"
    return main(["impute", *paths, *flags])


@pytest.fixture(scope="module")
def saved_model(tmp_path_factory):
    model = train(make_incomplete_frame(0), FAST_CONFIG).model
    save_model(model, directory := tmp_path_factory.mktemp("exact"))
    return model, directory


def assert_only_missing_values_changed(original_table, imputed_table):
    assert imputed_table.schema.types == original_table.schema.types
    assert imputed_table.column_names == original_table.column_names
    for name in original_table.column_names:
        for original_value, imputed_value in zip(
            original_table[name].to_pylist(), imputed_table[name].to_pylist(), strict=True
        ):
            assert imputed_value == original_value or (
                original_value is None and name in INPUT_COLUMNS
            ), name
            assert imputed_value is not None or name not in INPUT_COLUMNS, name
            if name in ("long", "word", "codes", "long_codes", "level"):
                assert imputed_value in INPUT_COLUMNS[name][0], name


@pytest.mark.parametrize("seed", range(3))
def test_impute_preserves_frame_dtypes_and_index(saved_model, seed):
    original_frame = make_incomplete_frame(seed).set_axis(np.arange(ROW_COUNT) // 2)
    with pytest.warns(GapsWarning, match=f"{original_frame.month.isna().sum()} in 'month'"):
        imputed_frame = saved_model[0].impute(original_frame)
    assert (
        imputed_frame.dtypes.tolist() == original_frame.dtypes.tolist()
        and imputed_frame.index.equals(original_frame.index)
    )
    assert_only_missing_values_changed(
        *(
            pa.Table.from_pandas(frame, preserve_index=False)
            for frame in (original_frame, imputed_frame)
        )
    )


def test_impute_matches_arrow_and_polars_columns_by_name(saved_model):
    table = pa.Table.from_pandas(make_incomplete_frame(1)).replace_schema_metadata()
    table = table.select(table.column_names[::-1])
    assert_only_missing_values_changed(table, saved_model[0].impute(table))
    polars_frame = pl.DataFrame(table.drop_columns(["month"]))
    assert_only_missing_values_changed(
        polars_frame.to_arrow(), saved_model[0].impute(polars_frame).to_arrow()
    )
    estimator, expected = (
        DenoisingAutoencoder.load(saved_model[1]),
        saved_model[0].encode(make_incomplete_frame(1)),
    )
    for x in (table, polars_frame):
        np.testing.assert_allclose(estimator.transform(x), expected, atol=1e-6)
        assert type(estimator.impute(x)) is type(x)


def test_impute_preserves_parquet_values_in_parquet_and_csv(saved_model, tmp_path):
    frame = make_incomplete_frame(2)
    table = pa.Table.from_pandas(frame)
    table = table.set_column(6, "word", table["word"].cast(pa.string_view()))
    table = table.append_column("key", pa.array([uuid.UUID(int=7).bytes] * ROW_COUNT, pa.uuid()))
    table = table.append_column("json", pa.array(['{"a": 1}'] * ROW_COUNT, pa.json_()))
    pq.write_table(table, data_path := tmp_path / "t.parquet")
    train(pd.read_parquet(data_path), FAST_CONFIG)
    assert run_train(data_path, tmp_path / "run", *FAST_FLAGS, renders_figures=True) == 0
    for suffix in ("parquet", "csv"):
        assert run_impute(saved_model[1], data_path, tmp_path / f"o.{suffix}") == 0
    assert_only_missing_values_changed(
        pq.read_table(data_path), pq.read_table(tmp_path / "o.parquet")
    )
    text_frame = pd.read_csv(tmp_path / "o.csv", dtype=str, keep_default_na=False)
    for name in ("float64", "count", "long", "word", "long_codes", "price", "month", "wait", "day"):
        is_observed = frame[name].notna()
        assert text_frame[name][is_observed].tolist() == list(
            map(str, frame[name][is_observed].astype(object))
        ), name
    assert set(text_frame.key) == {str(uuid.UUID(int=7))}


CSV_TEXT = (
    "\ufeff"
    + "\n".join(
        ["x;account;postcode;sex;visits;price;note;;"]
        + [
            f"{i / 8};{LARGE_INTEGERS[i % 2]};{['01234', '75001', ''][i % 3]};"
            f"{[1, 2, 2, ''][i % 4]};"
            f"{i % 5 if i % 7 else 'NA'};{f'${1000 + 37.5 * i:,.2f}' if i % 6 else ''};"
            + ('"a\r=1+1"' if i == 3 else f"n{i}")
            + ";;"
            for i in range(ROW_COUNT)
        ]
    )
    + "\n"
)


def test_impute_preserves_csv_values_in_csv_and_parquet(tmp_path, capsys):
    (data_path := tmp_path / "t.csv").write_bytes(CSV_TEXT.encode())
    assert run_train(data_path, tmp_path / "run", *FAST_FLAGS, "--force_impute=postcode") == 0
    for suffix in ("csv", "parquet"):
        assert run_impute(tmp_path / "run", data_path, tmp_path / f"o.{suffix}") == 0
    stdout = capsys.readouterr().out
    assert "visits: 9 'NA'" in stdout and "postcode: 20 empty" in stdout
    output_lines = (tmp_path / "o.csv").read_bytes().decode().split("\n")
    assert output_lines[0] == CSV_TEXT.split("\n")[0]
    for input_line, output_line in zip(CSV_TEXT.split("\n"), output_lines, strict=True):
        assert all(
            input_value in (output_value, "", "NA")
            for input_value, output_value in zip(
                input_line.split(";"), output_line.split(";"), strict=True
            )
        )
    text_frame = pd.read_csv(tmp_path / "o.csv", sep=";", dtype=str)
    assert set(text_frame.postcode) == {"01234", "75001"} and set(text_frame.sex) == {"1", "2"}
    assert (
        text_frame.visits.str.fullmatch(r"\d").all()
        and text_frame.price.str.fullmatch(r"\$\d,\d{3}\.\d\d").all()
    )
    parquet_frame = pd.read_parquet(tmp_path / "o.parquet")
    assert (
        parquet_frame[["account", "postcode"]].values.tolist()
        == text_frame[["account", "postcode"]].values.tolist()
    )
    assert parquet_frame.visits.dtype == np.int64 and parquet_frame.visits.tolist() == list(
        map(int, text_frame.visits)
    )
    assert run_impute(tmp_path / "run", data_path, tmp_path / "o.csv", "--missing=") == 1


def test_empty_missing_flag_keeps_na_as_category(tmp_path):
    (data_path := tmp_path / "t.csv").write_text("x,alley\n" + "1,NA\n2,paved\n,NA\n3,\n" * 5)
    run_train(data_path, tmp_path / "run", "--missing=", "--epochs=1")
    assert run_impute(tmp_path / "run", data_path, tmp_path / "o.csv") == 0
    alley = pd.read_csv(tmp_path / "o.csv", keep_default_na=False).alley
    assert set(alley[::2]) == {"NA"} and set(alley) == {"NA", "paved"}


@pytest.mark.parametrize("dtype", ["int64", "uint8", "float16", ">f8", "bool"])
def test_impute_preserves_array_dtype_and_observed_values(dtype, tmp_path):
    rng = np.random.default_rng(0)
    x = (
        rng.integers(2**62, size=(ROW_COUNT, 3))
        if dtype == "int64"
        else rng.integers(9, size=(ROW_COUNT, 3))
    ).astype(dtype)
    masked_array = np.ma.array(
        np.where(missing_mask := rng.random(x.shape) < 0.2, 0, x).astype(dtype), mask=missing_mask
    )
    estimator = DenoisingAutoencoder(architecture="dense", hidden=8, epochs=3).fit(masked_array)
    imputed_array = estimator.impute(masked_array)
    assert type(imputed_array) is np.ndarray and imputed_array.dtype == x.dtype
    assert imputed_array[missing_mask].all()
    np.testing.assert_array_equal(imputed_array[~missing_mask], x[~missing_mask])
    estimator.save(tmp_path / "model")
    np.save(tmp_path / "x.npy", x)
    pd.DataFrame(x.astype(x.dtype.newbyteorder("="))).add_prefix("c").to_parquet(
        tmp_path / "x.parquet"
    )
    readers = {"npy": np.load, "parquet": lambda path: pd.read_parquet(path).to_numpy()}
    for source, (target, read_output) in itertools.product(readers, readers.items()):
        assert (
            run_impute(tmp_path / "model", tmp_path / f"x.{source}", tmp_path / f"o.{target}") == 0
        )
        np.testing.assert_array_equal(actual := read_output(tmp_path / f"o.{target}"), x)
        assert actual.dtype.str[1:] == x.dtype.str[1:]


def test_impute_skips_column_without_observed_values():
    x = np.random.default_rng(0).normal(5, 1, (ROW_COUNT, 3))
    x[:, 1] = x[::9, 0] = np.nan
    with pytest.warns(GapsWarning, match=f"{ROW_COUNT} in 'column 1'"):
        imputed_array = train(x, FAST_CONFIG).model.impute(x)
    assert np.isnan(imputed_array).sum(0).tolist() == [0, ROW_COUNT, 0]


def test_encode_names_column_absent_from_polars_frame(saved_model):
    with pytest.raises(DaeError, match="no column 'float64'"):
        saved_model[0].encode(pl.DataFrame({"other": [1.0]}))


def test_impute_preserves_pandas_metadata_in_parquet(tmp_path):
    frame = (
        make_incomplete_frame(0)[["count", "codes", "long"]]
        .rename_axis("row")
        .set_axis(list(map(str, range(ROW_COUNT))))
    )
    frame.rename_axis("row").to_parquet(data_path := tmp_path / "t.parquet")
    assert run_train(data_path, tmp_path / "run", "--epochs=1") == 0
    assert run_impute(tmp_path / "run", data_path, tmp_path / "o.parquet") == 0
    imputed_frame = pd.read_parquet(tmp_path / "o.parquet")
    assert set(imputed_frame.codes) == {10, 20, 30} and imputed_frame.long.dtype == "Int64"
    assert imputed_frame.index.tolist() == frame.index.tolist()


@pytest.mark.parametrize("decimal_marks", [".,", ",."])
def test_impute_accepts_decimal_mark_that_differs_from_training(decimal_marks, tmp_path):
    frame = pd.DataFrame(
        np.random.default_rng(0).uniform(1, 9, (ROW_COUNT, 2)), columns=["a", "b"]
    ).round(3)
    frame.loc[0, "b"] = None
    for name, mark in zip("tn", decimal_marks, strict=True):
        frame.to_csv(
            tmp_path / f"{name}.csv", sep=";", decimal=mark, index=False, float_format="%.3f"
        )
    run_train(tmp_path / "t.csv", tmp_path / "run", f"--decimal={decimal_marks[0]}", "--epochs=1")
    for suffix in ("csv", "parquet"):
        assert run_impute(tmp_path / "run", tmp_path / "n.csv", tmp_path / f"o.{suffix}") == 0
    for imputed_frame in (
        pd.read_parquet(tmp_path / "o.parquet"),
        pd.read_csv(tmp_path / "o.csv", sep=";", decimal=decimal_marks[1]),
    ):
        pd.testing.assert_frame_equal(imputed_frame[1:], frame[1:])
        assert 1 < imputed_frame.b[0] < 9


def test_impute_preserves_dtype_of_entirely_missing_column(saved_model):
    original_frame = make_incomplete_frame(0).loc[
        lambda frame: frame.long.isna() & frame.flag.isna()
    ]
    imputed_frame = saved_model[0].impute(
        original_frame.assign(level=original_frame.level.cat.rename_categories(" {}".format))
    )
    assert (imputed_frame.long.dtype, imputed_frame.flag.dtype) == ("Int64", "boolean") and len(
        imputed_frame
    )
    assert list(imputed_frame.level.cat.categories) == [" high", " ?", " NA"]
