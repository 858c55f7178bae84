"""Tests layout detection and schema inference on table files."""

import gzip
import io
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dae_jax import Config, DaeError, Dataset, Split, load_dataset
from dae_jax.preprocessing.splits import prepare_splits
from dae_jax.preprocessing.write_back import write_back_frame
from dae_jax.tables.columns import Column
from dae_jax.tables.schema import infer_columns

BASELINE_CSV = "size,town,weight\n1.5,Nîmes,10\n,Lyon,20.25\n3.5,,30\n4.5,Lyon,\n"
EXPECTED_VALUES = [[1.5, 10, 0], [np.nan, 20.25, 1], [3.5, 30, np.nan], [4.5, np.nan, 1]]


def prepare_file(tmp_path, text, name="t.csv", header=None, **settings):
    content = text.encode() if isinstance(text, str) else text
    (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    return prepare_splits(
        load_dataset(tmp_path / name, header=header), Config(valid_size=0, **settings)
    )


def make_csv_with_missing_token(token):
    return (
        BASELINE_CSV.replace("\n,", f"\n{token},")
        .replace(",,", f",{token},")
        .replace(",\n", f",{token}\n")
    )


CSV_VARIANTS = {
    "baseline": BASELINE_CSV,
    "semicolons": BASELINE_CSV.replace(",", ";"),
    "tabs": BASELINE_CSV.replace(",", "\t"),
    "decimal commas": BASELINE_CSV.replace(",", ";").replace(".", ","),
    "byte-order mark": "\ufeff" + BASELINE_CSV,
    "crlf": BASELINE_CSV.replace("\n", "\r\n"),
    "blank rows": "\n" + BASELINE_CSV.replace("\n3.5", "\n\n,,\n  \n3.5") + "\n\n",
    "title": "Survey of 2026\n\n" + BASELINE_CSV,
    "title with a comma": "Survey, second round\n" + BASELINE_CSV,
    "padded title": "\ufeffSurvey,,\n,,\n" + BASELINE_CSV,
    "spaces": BASELINE_CSV.replace(",", " , "),
    "aligned": make_csv_with_missing_token("NA").replace(",", "    ").replace("\n", "\n  "),
    "row names": "size,town,weight\n"
    + "".join(f"r{i},{row}\n" for i, row in enumerate(BASELINE_CSV.split()[1:])),
    "trailing separators": BASELINE_CSV.replace("\n", ",,\n"),
    "letter case": BASELINE_CSV.replace("4.5,Lyon", "4.5,LYON"),
    "units": "size,town,weight\n$1.5,Nîmes,10 %\n,Lyon,20.25 %\n$3.5,,30 %\n$4.5,Lyon,\n",
    "underlined header": BASELINE_CSV.replace("weight\n", "weight\n-,,---\n"),
    "group header": "Site,,Load\n" + BASELINE_CSV,
    "cr": BASELINE_CSV.replace("\n", "\r"),
    "comments": "# Survey, 2026, final\n#\n"
    + BASELINE_CSV.replace("\n3.5", "\n# a, b, c\n#x\n3.5")
    + "# end",
    "long comment": "# Licence\n" * 300 + BASELINE_CSV,
    "no-break space": BASELINE_CSV.replace("4.5,Lyon", "4.5,Ly\u200bon\u00a0"),
    "no header": BASELINE_CSV.partition("\n")[2],
    "no last newline": BASELINE_CSV.rstrip("\n"),
    **{
        token: make_csv_with_missing_token(token)
        for token in ("NA", "n/a", "NaN", "NULL", "?", "#N/A", "None", "-")
    },
}


@pytest.mark.parametrize("text", CSV_VARIANTS.values(), ids=CSV_VARIANTS)
def test_text_format_variants_parse_to_same_values(tmp_path, text):
    inputs = prepare_file(tmp_path, text)
    np.testing.assert_array_equal(inputs.train.rows.source, EXPECTED_VALUES)
    assert inputs.preprocessor.input_columns[2].categories == ("Nîmes", "Lyon")


def test_gzip_and_parquet_parse_to_same_values(tmp_path):
    np.testing.assert_array_equal(
        prepare_file(tmp_path, BASELINE_CSV, "T.CSV.gz").train.rows.source, EXPECTED_VALUES
    )
    parquet = pd.read_csv(tmp_path / "T.CSV.gz").to_parquet()
    np.testing.assert_array_equal(
        prepare_file(tmp_path, parquet, "t.parquet").train.rows.source, EXPECTED_VALUES
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BASELINE_CSV.replace("20.25", "heavy"), "Column 'weight' .* row 2 has 'heavy'"),
        ("a,b\n$1,2\n€2,3\n$4,5\n", r"Column 'a' .* '\$1'"),
        ('a\tb\n1\tx\n2\t"big\n3\t"big\n4\ty\n', "row 2 opens a quote"),
        ("1 2 3\n4 5 6\n7 8\n" + "1 2 3\n" * 9, "not every row has 3 fields"),
        ('a,b\n"1,234",2\n"5,678",3\n', "decimal mark or a thousands separator"),
        ("a;b\n1.250;2\n980;3\n", "decimal mark or a thousands separator"),
        ("a,b\n" + "".join(f"{i}.5,1\n<0.5,2\n<0.5,3\n" for i in range(12)), "has '<0.5'"),
        ('a,b\n1,x\n2,"big one\n3,y\n4,z\n', "row 2 opens a quote"),
        (BASELINE_CSV.replace("10", "inf"), "Column 'weight' has an infinite value"),
        (BASELINE_CSV + "1,2,3,4\n", "Expected 3 columns"),
        (BASELINE_CSV.replace("town", "size"), "Two columns are named 'size'"),
        (BASELINE_CSV.encode("latin-1"), "Save it as UTF-8"),
        ("a,b\nx,1\ny,2\nTotal,3\n", "is a total"),
        ("a,b\n", "empty"),
        ("a,b\n1,x\0\n", "NUL bytes"),
        ("", "empty"),
        (",".join(["1"] * 20_001), "the limit is 20000"),
    ],
    ids=range(17),
)
def test_malformed_table_raises_descriptive_error(tmp_path, text, message):
    with pytest.raises(DaeError, match=message):
        prepare_file(tmp_path, text)


@pytest.mark.parametrize(
    ("first_row", "is_header"),
    [("400,402,404", True), ("0,1,2", True), ("2,3,4", False), ("1.5,-,2.5", False)],
)
def test_numeric_first_row_is_header_only_if_index_or_out_of_range(tmp_path, first_row, is_header):
    assert (
        len(prepare_file(tmp_path, f"{first_row}\n1.5,2,7\n3,5.5,1\n").train.rows) == 3 - is_header
    )


def test_parquet_decimal_column_keeps_scale_after_imputation(tmp_path):
    prices = pa.array([Decimal("1.50"), None, Decimal("3.25")])
    pq.write_table(
        pa.table({"price": prices, "uuid": [b"\xff", b"\xfe", b"\xfd"]}), tmp_path / "t.parquet"
    )
    dataset = load_dataset(tmp_path / "t.parquet")
    preprocessor = prepare_splits(dataset, Config()).preprocessor
    imputed_frame = write_back_frame(
        dataset.train.x,
        np.full((3, 1), 2.126),
        preprocessor,
        preprocessor.parse_values(dataset.train.x),
    )
    assert list(map(str, imputed_frame.price)) == ["1.50", "2.13", "3.25"]


def test_explicit_options_override_inference(tmp_path):
    text = 'a,b\n"1,234",2\n"5,678",3\n'
    assert prepare_file(tmp_path, text, decimal=".").train.rows.source[0, 0] == 1234
    assert prepare_file(tmp_path, text, decimal=",").train.rows.source[0, 0] == 1.234
    assert len(prepare_file(tmp_path, "5,9\n1,2\n3,4\n", header=True).train.rows) == 2
    columns = prepare_file(
        tmp_path, BASELINE_CSV, ignore=["TOWN"], categorical=["Size"]
    ).preprocessor.columns
    assert [column.format_summary() for column in columns[:2]] == [
        "3 categories (1.5, 3.5, 4.5)",
        "left out (as asked)",
    ]


def test_infer_columns_detects_each_column_type():
    indices = np.arange(600)
    frame = pd.DataFrame(
        {
            "row": indices,
            "user_id": indices * 7 % 601,
            "note": [f"visit number {i}" for i in indices],
            "day": pd.date_range("2026-01-01", periods=600).strftime("%d.%m.%Y"),
            "nothing": np.nan,
            "constant": 3,
            "garage": np.where(indices % 2, "None", "Double"),
            "flag": indices % 3 == 0,
        }
    )
    columns = infer_columns(frame, indices)
    reasons = [column.exclusion_reason.split(" ")[0] for column in columns]
    assert reasons == ["identifier"] * 3 + ["", "empty", "", "", ""] and columns[3].time_format
    assert [column.categories for column in columns[5:]] == [
        (),
        ("Double", "None"),
        ("True", "False"),
    ]
    assert infer_columns(frame, indices, categorical=["note"])[:3] == columns[:3]


def test_unseen_category_parses_to_nan_but_is_not_missing():
    column = Column("town", ("Lyon", "Nîmes"))
    series = pd.Series(["LYON", "Ni\u0302mes", "Metz", " n/a"])
    np.testing.assert_array_equal(column.parse_values(series), [0, 1, np.nan, np.nan])
    assert Column("sign", ("+ve", "-ve")).parse_values(pd.Series(["'-ve"])) == [1]
    assert column.find_missing(series).tolist() == [False, False, False, True]


def test_workbook_and_partitioned_directory_parse_to_same_values(tmp_path):
    frame = pd.read_csv(io.StringIO(BASELINE_CSV))
    frame.to_excel(tmp_path / "t.xlsx", index=False, startrow=2)
    frame.assign(part=["01", "01", "02", "02"]).to_parquet(
        tmp_path / "partitioned", partition_cols=["part"]
    )
    for name, ignore in (("t.xlsx", []), ("partitioned", ["part"])):
        inputs = prepare_splits(load_dataset(tmp_path / name), Config(valid_size=0, ignore=ignore))
        np.testing.assert_array_equal(inputs.train.rows.source, EXPECTED_VALUES)
    assert set(load_dataset(tmp_path / "partitioned").train.x.part) == {"01", "02"}


@pytest.mark.parametrize("name", ["t.txt", "t.dat", "t.data"])
def test_savetxt_output_loads_exactly(tmp_path, name):
    x = np.random.default_rng(0).normal(size=(6, 3))
    np.savetxt(tmp_path / name, x)
    np.testing.assert_array_equal(
        prepare_splits(load_dataset(tmp_path / name), Config()).train.rows.source, x
    )


def test_multiline_quoted_field_may_contain_separators(tmp_path):
    text = 'a,b,address\n1,2,x\n3,4,"Flat 3\n1 High St, Town, County\nAB1"\n5,6,x\n'
    assert prepare_file(tmp_path, text).train.rows.source[:, 0].tolist() == [1, 3, 5]


def test_digit_codes_are_not_parsed_as_numbers(tmp_path):
    rows = [
        f"{i % 7},0{i % 3}234,{2**60 + i % 2},{f'PC {i}' if i % 4 else 3000 + i}" for i in range(60)
    ]
    columns = prepare_file(
        tmp_path, "\n".join(["n,postcode,account,ticket", *rows])
    ).preprocessor.columns
    assert columns[1].categories == ("00234", "01234", "02234")
    assert columns[2].categories == (str(2**60), str(2**60 + 1))
    assert columns[3].exclusion_reason.startswith("identifier")


@pytest.mark.parametrize("code", [-200, -999, 9999])
def test_sentinel_value_raises_unless_missing_is_set(tmp_path, code):
    values = np.random.default_rng(0).uniform(5, 15, (40, 2)).round(1)
    values[::5, 1] = code
    text = pd.DataFrame(values, columns=["a", "reading"]).to_csv(index=False)
    for prepare_inputs in (
        lambda **settings: prepare_file(tmp_path, text, **settings),
        lambda **settings: prepare_splits(Dataset(Split(values)), Config(valid_size=0, **settings)),
    ):
        with pytest.raises(DaeError, match=f"is {code} in 20% .* --missing={code}"):
            prepare_inputs()
        assert np.isnan(prepare_inputs(missing=[code]).train.rows.take()[:, 1]).sum() == 8
        assert not prepare_inputs(missing=[]).preprocessor.has_missing


def test_frequent_zero_is_not_treated_as_sentinel(tmp_path):
    assert not prepare_file(tmp_path, "a,b\n" + "0,1\n500,2\n510,3\n" * 9).preprocessor.has_missing


def test_date_labels_load_as_iso_strings(tmp_path):
    days = pd.to_datetime(["2026-01-01", "2026-01-02", None]).date
    pd.DataFrame({"a": [1, 2, 3], "day": days}).to_parquet(tmp_path / "t.parquet")
    labels = load_dataset(tmp_path / "t.parquet", label="day").train.y
    assert labels.tolist() == ["2026-01-01", "2026-01-02", None]


@pytest.mark.parametrize(
    ("delimiter", "header"), [(" ", "a b"), (",", "a,b"), (",", "a b"), ("\t", "Run 7\na\tb")]
)
def test_commented_header_sets_column_names(tmp_path, delimiter, header):
    x = np.random.default_rng(0).normal(size=(6, 2))
    np.savetxt(tmp_path / "t.txt", x, delimiter=delimiter, header=header, footer="end here")
    dataset = load_dataset(tmp_path / "t.txt", label="a")
    assert list(dataset.train.x) == ["b"] and dataset.train.y.astype(float).tolist() == list(
        x[:, 0]
    )


def test_hash_prefixed_fields_are_not_parsed_as_comments(tmp_path):
    inputs = prepare_file(tmp_path, "# of beds,order\n1,#12\n#N/A,# 13\n3,#12\n")
    assert inputs.preprocessor.columns[0].name == "# of beds" and len(inputs.train.rows) == 3
    assert len(prepare_file(tmp_path, "colour,x\n#f00,1.5\n# 2,2.5\nred,3.5\n").train.rows) == 3


@pytest.mark.parametrize("decimal_mark", ".,")
@pytest.mark.parametrize("group_separator", [" ", "\u00a0", "\u202f", "\u2009", "'", "\u2019"])
def test_unicode_minus_signs_and_group_separators_are_parsed(
    tmp_path, group_separator, decimal_mark
):
    text = "a;b\n1_234_567.5;€ 1_000\n\u22122_000;\u2212€ 3\n\u20137;€ 5\n"
    text = text.replace("_", group_separator).replace(".", decimal_mark)
    expected = [[1234567.5, 1000], [-2000, -3], [-7, 5]]
    np.testing.assert_array_equal(prepare_file(tmp_path, text).train.rows.source, expected)


def test_whitespace_variants_map_to_one_category_or_label(tmp_path):
    text = "name,x\nAnna\u00a0 Berg,1\nAnna Berg,2\nTom Lee,3\nAnna Berg,4\n"
    inputs = prepare_file(tmp_path, text)
    assert inputs.preprocessor.columns[0].categories == ("Anna Berg", "Tom Lee")
    assert inputs.train.rows.source[:, 1].tolist() == [0, 0, 1, 0]
    assert set(load_dataset(tmp_path / "t.csv", label="name").train.y) == {"Anna Berg", "Tom Lee"}


@pytest.mark.parametrize(("token", "categories"), [("", ("DE", "NA", "US")), ("NA", ("DE", "US"))])
def test_na_is_category_if_missing_numbers_are_empty(tmp_path, token, categories):
    inputs = prepare_file(tmp_path, f"x,country\n1.5,DE\n2.5,NA\n{token},US\n")
    assert inputs.preprocessor.columns[1].categories == categories
