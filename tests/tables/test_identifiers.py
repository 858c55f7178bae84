"""Tests the detection of identifier, postcode, phone number and free-text columns."""

import numpy as np
import pandas as pd
import pytest

from dae_jax import Config, DaeError, Dataset, Split
from dae_jax.preprocessing.splits import prepare_splits
from dae_jax.serialization import migrations
from dae_jax.tables.schema import infer_columns

ROW_COUNT = 100
ROW_INDICES = np.arange(ROW_COUNT)
NOISE = np.random.default_rng(0).normal(size=ROW_COUNT)


def infer_column(name, values, **settings):
    frame = pd.DataFrame({name: np.resize(np.array(values), ROW_COUNT), "noise": NOISE})
    inputs = prepare_splits(Dataset(Split(frame)), Config(valid_size=0, **settings))
    return inputs.preprocessor.columns[0]


@pytest.mark.parametrize(
    ("names", "values", "reason"),
    [
        (
            "customer_id|CustomerID|USERID|id_cliente|Acct No.|order #|MRN",
            ROW_INDICES // 2,
            "identifier",
        ),
        ("store_id|subject", [1.0, 2.0, 3.0, np.nan], "identifier"),
        ("patient|sku", ["P001", "P002", "P003"], "identifier"),
        ("contact|anything", ["a@b.org", "c@d.org"], "identifier"),
        ("zip|ZIP Code|billing_zip5|PLZ|postalCode|código postal", [94105, 10001], "postcode"),
        ("zip", ["94105", "10001-1234", "02134"], "postcode"),
        ("postcode|area", ["SW1A 1AA", "M1 1AE"], "postcode"),
        ("phone|Mobile No|tel_2", [2025550100, 2025550101], "phone number"),
        ("phone|other", ["+12025550100", "+442079460000"], "phone number"),
        ("phone|other", ["(202) 555-0100", "202 555 0101", "+33 1 23 45 67 89"], "phone number"),
        ("comment|Notes", ["ok", "call me back"], "free text"),
        ("why", [f"box {i} was damaged" for i in range(20)] + [None] * 80, "free text"),
        ("sparse", [1.5, 2.5, *[np.nan] * 10], "over 80% missing"),
    ],
)
def test_identifier_and_sparse_columns_are_not_imputed(names, values, reason):
    for name in names.split("|"):
        column = infer_column(name, values)
        assert reason in (column.not_imputed_reason or column.exclusion_reason), name


@pytest.mark.parametrize(
    ("names", "values"),
    [
        (
            "paid|lipid|price_index|atomic_number|orders_per_user_id|zip_population",
            ROW_INDICES * 7 % 101,
        ),
        ("Id|zip|phone|customer", NOISE.round(2)),
        ("has_id|phone|student", [0, 1]),
        ("key|phone|cell|note|uv_index", [2, 3, 5, 7]),
        ("x|dose|age", ROW_INDICES + 1),
        ("gain", [f"+{value:.9f}" for value in np.abs(NOISE) + 1]),
        ("exactly_80", [1.5, *[np.nan] * 4, 2.5, *[np.nan] * 4]),
        ("subject|opinion", ["Physics", "Neither agree nor disagree", "Art"]),
    ],
)
def test_measurements_and_categories_are_imputed(names, values):
    for name in names.split("|"):
        column = infer_column(name, values)
        assert column.format_summary() == "numeric" or column.categories[0] == "Physics", name
        assert not column.not_imputed_reason, name


@pytest.mark.parametrize(
    ("name", "other_values", "expected_reason"),
    [
        ("load", 2 * ROW_INDICES + 20 * NOISE, ""),
        ("load", np.sin(ROW_INDICES / 3), ""),
        ("load", NOISE, "identifier"),
        ("Sr. No.", 2 * ROW_INDICES + NOISE, "identifier"),
    ],
)
def test_row_counter_is_kept_if_correlated_with_another_column(name, other_values, expected_reason):
    frame = pd.DataFrame({name: ROW_INDICES + 1, "b": other_values})
    assert infer_columns(frame, ROW_INDICES)[0].exclusion_reason == expected_reason


def test_invalid_value_outside_training_rows_is_reported():
    frame = pd.DataFrame({"weight": [*map(str, NOISE), "heavy"]})
    with pytest.raises(DaeError, match=f"data row {ROW_COUNT + 1} has 'heavy'"):
        infer_columns(frame, ROW_INDICES)


def test_force_impute_and_categorical_override_heuristics():
    assert not infer_column("zip", [94105, 10001], force_impute="*").not_imputed_reason
    assert (
        infer_column("user_id", ROW_INDICES // 2, categorical=["user_id"])
        .format_summary()
        .endswith("…)")
    )
    with pytest.raises(DaeError, match=r"'user_id', which is left out .* under categorical"):
        infer_column("user_id", ROW_INDICES // 2, force_impute="user_id")


def test_format_3_run_resumes_with_format_3_heuristics():
    frame = pd.DataFrame(
        {
            "x": ROW_INDICES + 1,
            "zip": np.resize([94105, 10001, 60601], ROW_COUNT),
            "name": np.resize(["A B", "A\u00a0B", "a b"], ROW_COUNT),
            "t": np.resize(["2024-03-01 10:00:00 UTC", "2024-03-02 10:00:00 UTC"], ROW_COUNT),
            "sum": np.resize(["1\u2009000", "2\u2009000"], ROW_COUNT),
        }
    )
    stored_config = Config().to_dict() | {"given": [], "upper_layers": []}
    assert migrations.build_resume_context(stored_config).infer_columns is infer_columns
    del stored_config["force_impute"]
    columns = migrations.build_resume_context(stored_config).infer_columns(frame, ROW_INDICES)
    assert [column.format_summary() for column in columns] == [
        "left out (identifier)",
        "numeric",
        "2 categories (A B, A\u00a0B)",
        "left out (dates that no one format reads)",
        "2 categories (1\u2009000, 2\u2009000)",
    ]
    assert "not_imputed" not in repr(columns)
