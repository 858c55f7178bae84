"""Tests that commands preserve all but the imputed values of a table, or report what they drop.

The commands run with a model that imputes constants, so nothing is trained or compiled.
"""

import datetime

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dae_jax import Config, load_dataset
from dae_jax.cli import apply, common
from dae_jax.cli.main import main
from dae_jax.preprocessing.labels import NumericLabelEncoder
from dae_jax.preprocessing.splits import prepare_splits
from dae_jax.preprocessing.write_back import write_back_frame
from dae_jax.trained_model import Model

ROW_COUNT = 24
# The value that `ConstantModel` imputes in column `x`, whose observed values are 1.5 to 9.5.
IMPUTED_VALUE = 4.5
SAFE_STRINGS = ["+1-202-555-0100", "-ve", "@user", "#12", "a,b;c", 'say "hi"', "é\u00a0x", "a\nb"]


class ConstantModel(Model):
    def impute(self, x):
        preprocessor = self.preprocessor.adapt_to_frame(x)
        parsed_values = preprocessor.parse_values(x)
        constants = [
            0 if column.categories else IMPUTED_VALUE for column in preprocessor.input_columns
        ]
        return write_back_frame(x, np.tile(constants, (len(x), 1)), preprocessor, parsed_values)

    def predict(self, x):
        return np.zeros(len(x))


@pytest.fixture
def run_cli(monkeypatch, tmp_path, capsys):
    """Returns a function that runs a `dae` command with a `ConstantModel`.

    The function returns the output path and the text that the command printed.
    """

    def fit_model(command, values):
        dataset = common.load_unlabelled_dataset(values)
        config = Config(valid_size=0, force_impute=getattr(values, "force_impute", None))
        preprocessor = prepare_splits(dataset, config).preprocessor
        return ConstantModel(preprocessor, (), {}, NumericLabelEncoder(None, 0, 1, 0, 1))

    def run_command(data_path, output_name, *flags, command="impute"):
        output = tmp_path / output_name
        status = main([command, "--model=m", f"--data={data_path}", f"--output={output}", *flags])
        captured = capsys.readouterr()
        assert status == 0, captured.err
        return output, captured.out + captured.err

    monkeypatch.setattr(common, "load_stored_model", fit_model)
    monkeypatch.setattr(apply, "require_network", lambda model: None)
    monkeypatch.setattr(apply, "sample_completion", lambda model, x, **_: model.impute(x))
    monkeypatch.setattr(common, "_VALUES_PER_CHUNK", 64)  # Wider tables have several chunks.
    return run_command


def make_frame(rng, row_count=ROW_COUNT):
    x = rng.permutation(np.resize([1.5, 9.5, np.nan, 2.5, 7.5, 3.5], row_count))
    return pd.DataFrame({"x": x, "y": rng.normal(size=row_count).round(3)})


def make_text_table(rng):
    """Returns a random delimited table, drawn from `rng`, as a tuple of three strings.

    The strings are the file extension, the input text, and the text expected after imputation.
    """

    def choose_option(*options):
        return options[rng.integers(len(options))]

    suffix, separator = choose_option((".csv", ","), (".csv", ";"), (".tsv", "\t"), (".txt", "  "))
    is_space_separated, quotes_all = separator == "  ", choose_option(True, False, False)
    endings = choose_option(["\n"], ["\r\n"], ["\r"], ["\n", "\r\n"])

    def format_record(fields):
        special_characters = set(separator + '"\n')
        return separator.join(
            '"' + field.replace('"', '""') + '"'
            if quotes_all or special_characters & set(field)
            else field
            for field in fields
        )

    records = [(line, line) for line in choose_option([], ["Report", ""], ["# by us, today", "#"])]
    records.append((header := format_record(["x", "y", "note"]), header))
    for x, y in make_frame(rng).to_numpy():
        other_fields = [choose_option(f"{y}", f"{y:.4f}", f"{y:e}"), choose_option(*SAFE_STRINGS)]
        missing_token = choose_option("NA", "NaN", "NA" if is_space_separated else "")
        values = (missing_token, str(IMPUTED_VALUE)) if np.isnan(x) else (f"{x:.2f}",) * 2
        records.append(tuple(format_record([value, *other_fields]) for value in values))
        if rng.random() < 0.15:
            records.append((line := choose_option("", separator * 2, "# checked", "# a b"), line))
    terminators = [choose_option(*endings) for _ in records[1:]] + [choose_option("", endings[0])]
    bom = choose_option("", "\ufeff")
    texts = (
        bom + "".join(record[i] + end for record, end in zip(records, terminators, strict=True))
        for i in range(2)
    )
    return suffix, *texts


@pytest.mark.parametrize("seed", range(8))
def test_text_output_preserves_bytes_outside_imputed_fields(run_cli, tmp_path, seed):
    suffix, input_text, expected = make_text_table(np.random.default_rng(seed))
    (data_path := tmp_path / f"t{suffix}").write_bytes(input_text.encode())
    output, messages = run_cli(data_path, f"o{suffix}")
    assert output.read_bytes().decode() == expected and "Guarded" not in messages
    output, messages = run_cli(data_path, "o.parquet")
    assert pd.read_parquet(output).x.eq(IMPUTED_VALUE).tolist().count(True) == ROW_COUNT // 6
    assert ("above the table" in messages) == ("Report" in input_text or "# by us" in input_text)
    assert ("within the table" in messages) == ("# checked" in input_text or "# a b" in input_text)


def test_index_shadowed_by_output_column_is_reported(run_cli, tmp_path):
    frame = make_frame(np.random.default_rng(0))
    frame.set_axis(pd.Index(frame.y.astype(str), name="label")).to_parquet(tmp_path / "t.parquet")
    _, messages = run_cli(tmp_path / "t.parquet", "o.csv", command="predict")
    assert "the index 'label'" in messages


INDEXES = {
    "default": pd.RangeIndex(ROW_COUNT),
    "range": pd.RangeIndex(100, 100 + 2 * ROW_COUNT, 2),
    "named range": pd.RangeIndex(ROW_COUNT, name="trial"),
    "dates": pd.date_range("2024-01-01", periods=ROW_COUNT, tz="Europe/Paris", unit="us"),
    "named with null": pd.Index([None, *"abc" * 7, "a", "b"], name="site"),
    "multi with range": pd.MultiIndex.from_arrays([["a", "b"] * 12, range(ROW_COUNT)]),
    "multi": pd.MultiIndex.from_product([list("ab"), range(12)], names=["arm", None]),
}
EXTRA_COLUMNS = {
    "long": pd.array([2**60 + 1, 2**60 + 2] * 12, "Int64"),
    "level": pd.Categorical(["low", "high"] * 12, ["low", "high"], ordered=True),
    "moment": pd.date_range("2024-01-01 00:00:00.000000001", periods=ROW_COUNT, freq="h"),
    "formula": ["=1+1", "-ve"] * 12,
    "digits": ["1", "25", "7"] * 8,
    "blob": [b"\xff", None] * 12,
}


@pytest.mark.parametrize("part_count", [1, 2])
@pytest.mark.parametrize("index_name", INDEXES)
def test_parquet_output_preserves_index_types_order_and_metadata(
    run_cli, tmp_path, index_name, part_count
):
    rng = np.random.default_rng([list(INDEXES).index(index_name), part_count])
    extra_columns = {name: values for name, values in EXTRA_COLUMNS.items() if rng.random() < 0.5}
    frame = make_frame(rng).assign(**extra_columns).set_axis(INDEXES[index_name])
    (data_path := tmp_path / "parts").mkdir()
    part_size = ROW_COUNT // part_count
    for i in range(part_count):
        table = pa.Table.from_pandas(frame.iloc[i * part_size : (i + 1) * part_size])
        table = table.replace_schema_metadata(table.schema.metadata | {b"owner": b"lab"})
        pq.write_table(table, data_path / f"part.{9 + i}.parquet", compression="zstd")
    data_path = data_path if part_count > 1 else data_path / "part.9.parquet"
    expected = frame.fillna({"x": IMPUTED_VALUE})

    output, _ = run_cli(data_path, "o.parquet")
    pd.testing.assert_frame_equal(pd.read_parquet(output), expected, check_freq=False)
    assert pq.read_schema(output).metadata[b"owner"] == b"lab"
    assert pq.read_metadata(output).row_group(0).column(0).compression == "ZSTD"
    assert part_count > 1 or pq.read_schema(output) == pq.read_schema(data_path)

    output, messages = run_cli(data_path, "o.csv")
    level_count = frame.index.nlevels * (index_name != "default")
    expected_lines = expected[["x", "y"]].to_csv(index=bool(level_count), header=False).splitlines()
    actual_lines = output.read_text().splitlines()[1:]
    assert [line.split(",")[: level_count + 2] for line in actual_lines] == [
        line.split(",") for line in expected_lines
    ]
    assert "the metadata 'owner'" in messages
    assert ("Guarded 24 values" in messages) == ("formula" in extra_columns)

    output, _ = run_cli(data_path, "p.parquet", command="predict")
    assert pd.read_parquet(output).index.equals(frame.index)


@pytest.mark.parametrize("index_name", ["range", "dates"])
def test_multiple_imputation_repeats_index(run_cli, tmp_path, index_name):
    frame = make_frame(np.random.default_rng(0)).set_axis(INDEXES[index_name])
    frame.to_parquet(data_path := tmp_path / "t.parquet")
    draws = pd.read_parquet(run_cli(data_path, "o.parquet", "--draws=2")[0])
    assert list(draws) == ["draw", "x", "y"] and list(draws.index) == 2 * list(frame.index)
    assert run_cli(data_path, "o.csv", "--draws=2")[0].read_text().startswith("draw,,x,y\n")


def test_draws_repeat_only_data_rows_and_predictions_keep_row_names(run_cli, tmp_path):
    (data_path := tmp_path / "t.csv").write_bytes(b"Title\r\n,x\r\nr1,1.5\r\n\r\nr2,\r\nr3,9.5")
    template = "{0},r1,1.5\r\n{1}{0},r2,4.5\r\n{0},r3,9.5"
    expected = "Title\r\ndraw,,x\r\n" + template.format(1, "\r\n") + "\r\n" + template.format(2, "")
    assert run_cli(data_path, "o.csv", "--draws=2")[0].read_bytes().decode() == expected
    prediction_bytes = run_cli(data_path, "p.csv", command="predict")[0].read_bytes()
    assert prediction_bytes == b",label\r\nr1,0.0\r\nr2,0.0\r\nr3,0.0\r\n"


def test_partitions_are_unified_and_sorted_in_natural_order(run_cli, tmp_path):
    partitions = {
        "month=9": pd.DataFrame({"x": [1.5, None], "n": pd.array([1, 2], "Int64")}),
        "month=10": pd.DataFrame({"x": [9.5, 2.5], "n": [0.5, 1.5], "blob": [b"a", b"b"]}),
    }
    for name, partition in partitions.items():
        (tmp_path / "t" / name).mkdir(parents=True)
        partition.to_parquet(tmp_path / "t" / name / "0.parquet")
    actual = pd.read_parquet(run_cli(tmp_path / "t", "o.parquet")[0]).to_dict("list")
    assert actual == {
        "x": [1.5, IMPUTED_VALUE, 9.5, 2.5],
        "n": [1, 2, 0.5, 1.5],
        "blob": [None, None, b"a", b"b"],
        "month": [9, 9, 10, 10],
    }


@pytest.mark.parametrize(
    "timestamps",
    [
        pa.array([datetime.datetime(9999, 12, 31), datetime.datetime(1500, 1, 1)] * 12),
        pa.array([1, 1_700_000_000_123_456_789] * 12, pa.timestamp("ns")),
    ],
    ids=["distant", "nanoseconds"],
)
def test_int96_timestamps_are_exact(run_cli, tmp_path, timestamps):
    table = pa.table({"x": make_frame(np.random.default_rng(0)).x, "t": timestamps})
    data_path = tmp_path / "t.parquet"
    pq.write_table(table, data_path, use_deprecated_int96_timestamps=True, store_schema=False)
    output, messages = run_cli(data_path, "o.parquet")
    assert pq.read_table(output)["t"].combine_chunks() == timestamps and "INT96" in messages


@pytest.mark.parametrize("state", ["hidden", "veryHidden"])
def test_first_visible_sheet_is_read_and_others_are_reported(run_cli, tmp_path, state):
    workbook = openpyxl.Workbook()
    workbook.active.title = "empty"
    for name in ("old", "data", "notes"):
        sheet = workbook.create_sheet(name)
        for row in (["Title"], ["x", "sheet"], [1.5, name], [None, name], [9.5, "-ve"]):
            sheet.append(row)
    workbook["old"].sheet_state = state
    workbook.save(data_path := tmp_path / "t.xlsx")
    output, messages = run_cli(data_path, "o.csv")
    assert output.read_bytes() == b"Title,\nx,sheet\n1.5,data\n4.5,data\n9.5,'-ve\n"
    assert f"Read sheet 'data' of {data_path}, and not 'notes', 'old' (hidden)" in messages
    with pytest.warns(UserWarning, match="Only sheet 'data' .* not 'notes'"):
        load_dataset(data_path)


def test_text_source_escapes_only_executable_values(run_cli, tmp_path):
    executable_values = ["=1+1", "+cmd|x", "-SUM(A1)", "@Sheet!A1", " =2"]
    safe_values = ["+44 20 7946 0000", "-ve", "@user", "-", "a=(b)"]

    def format_table(title, values):
        return f"{title}\nx,text\n" + "".join(f"{i}.5,{value}\n" for i, value in enumerate(values))

    (data_path := tmp_path / "t.csv").write_text(
        format_table("=title()", executable_values + safe_values)
    )
    output, messages = run_cli(data_path, "o.csv")
    escaped_values = [f"'{value}" for value in executable_values]
    assert output.read_text() == format_table("'=title()", escaped_values + safe_values)
    assert "Guarded 6 values" in messages


def test_separator_conversion_keeps_comments_and_writes_header(run_cli, tmp_path):
    (data_path := tmp_path / "t.txt").write_text(
        "# by us, today\n# x y\n1.5 1\nnan 2\n9.5 4\n# end\n"
    )
    assert (
        run_cli(data_path, "o.csv")[0].read_text()
        == "# by us, today\nx,y\n1.5,1\n4.5,2\n9.5,4\n# end\n"
    )
    assert run_cli(data_path, "o.txt")[0].read_text() == data_path.read_text().replace("nan", "4.5")


def test_skipped_columns_are_reported_and_force_impute_overrides(run_cli, tmp_path):
    frame = make_frame(np.random.default_rng(0)).assign(
        zip=["94105", "10001", None] * 8,
        order_id=[None, *map(str, range(1000, 1023))],
        rare=[1.5, 9.5, *[None] * 22],
    )
    frame.to_csv(data_path := tmp_path / "t.csv", index=False)
    output, messages = run_cli(data_path, "o.csv")
    assert output.read_text() == frame.fillna({"x": IMPUTED_VALUE}).to_csv(index=False)
    assert (
        "zip: 8 missing (postcode)" in messages and "order_id: 1 missing (identifier)" in messages
    )
    assert "rare: 22 missing (over 80% missing)" in messages
    assert np.isnan(np.load(run_cli(data_path, "o.npy")[0])).sum(0).tolist() == [0, 0, 8, 1, 22]
    actual = pd.read_csv(run_cli(data_path, "o.csv", "--force_impute=rare,ZIP")[0])
    assert set(actual.zip) == {94105, 10001} and set(actual.rare[2:]) == {IMPUTED_VALUE}
