"""Tests the check that compares inputs with the training rows. It needs no trained network."""

import warnings

import numpy as np
import pandas as pd
import pytest

from dae_jax import Config, DaeError, Dataset, Split
from dae_jax.preprocessing.input_check import InputSampler, check_inputs, fit_input_statistics
from dae_jax.preprocessing.splits import prepare_splits

pytestmark = pytest.mark.filterwarnings("error:.*unlike the training rows")
SCALINGS = ["columns", "shared", "none"]


def make_table(seed, row_count=1000):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "temperature": rng.normal(15, 8, row_count).round(1),
            "income": rng.lognormal(10, 1.5, row_count).round(),
            "returns": rng.standard_t(2, row_count),
            "visits": rng.poisson(0.3, row_count),
            "glucose": rng.uniform(70, 180, row_count).round(),
            "fraud": (rng.random(row_count) < 0.01).astype(int),
            "optional": np.where(rng.random(row_count) < 0.7, np.nan, rng.random(row_count)),
            "region": rng.choice(["north", "south", "east"], row_count),
            "product": [f"p{product_number % 15}" for product_number in rng.zipf(2, row_count)],
        }
    )


def build_check(training_data, scaling="auto"):
    inputs = prepare_splits(Dataset(Split(training_data)), Config(scaling=scaling))
    statistics = fit_input_statistics(inputs.preprocessor, inputs.train.rows)
    return lambda x: check_inputs(inputs.preprocessor, statistics, x, "These rows")


@pytest.fixture(scope="module", params=SCALINGS)
def check_table(request):
    return build_check(make_table(0), request.param)


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("training_row_count", [30, 200, 3000])
def test_check_accepts_rows_from_the_training_distribution(training_row_count, scaling):
    with warnings.catch_warnings(record=True, action="always") as warning_records:
        for seed in range(4):
            check_table = build_check(make_table(seed, training_row_count), scaling)
            for row_count in (1, 6, 50, 5000):
                check_table(make_table(100 + seed, row_count))
    assert [str(warning.message) for warning in warning_records] == []


def test_check_accepts_subgroups_outliers_and_infrequent_unseen_categories(check_table):
    table = make_table(1)
    for subgroup in (table[table.fraud == 1], table.nlargest(30, "temperature"), table[:1]):
        assert check_table(subgroup) is None
    table.loc[:2, "temperature"] = [150, 170, -300]
    table.loc[:50, "region"] = "west"
    assert check_table(table) is None


@pytest.mark.parametrize(
    ("column", "code", "fraction"),
    [
        ("temperature", -999, 0.3),
        ("temperature", -99999, 0.5),
        ("temperature", 9999, 0.004),
        ("temperature", 99, 0.1),
        ("income", -1, 0.1),
        ("visits", -9, 0.1),
        ("glucose", 0, 0.1),
    ],
)
def test_check_rejects_sentinel_code(check_table, column, code, fraction):
    table = make_table(1)
    table.loc[table.index < fraction * len(table), column] = code
    with pytest.raises(DaeError, match=f"column '{column}' is {code} in {fraction:.1%} .*missing"):
        check_table(table)


def test_check_warns_of_single_conventional_sentinel(check_table):
    with pytest.warns(UserWarning, match="column 'temperature' is -999 in 100.0%"):
        check_table(make_table(1, 1).assign(temperature=-999))


@pytest.mark.parametrize(
    ("column", "scale", "offset"),
    [("temperature", 1.8, 32), ("temperature", 1, 273.15), ("glucose", 1.8, 0)],
)
@pytest.mark.parametrize("row_count", [20, 1000])
def test_check_rejects_other_units(check_table, column, scale, offset, row_count):
    table = make_table(1, row_count)
    table[column] = scale * table[column] + offset
    with pytest.raises(DaeError, match=f"column '{column}' .* same units"):
        check_table(table)


def test_check_rejects_other_units_in_array_and_test_split():
    training_table, shifted_table = (
        make_table(seed)[["glucose", "temperature"]] for seed in (0, 1)
    )
    shifted_table["temperature"] = 1.8 * shifted_table.temperature + 32
    with pytest.raises(DaeError, match="column 1 has"):
        build_check(training_table.to_numpy())(shifted_table.to_numpy())
    with pytest.raises(DaeError, match=r"The test rows .* column 'temperature' has"):
        prepare_splits(Dataset(Split(training_table), Split(shifted_table)), Config())


def test_check_rejects_all_unseen_categories_and_warns_of_frequent_ones(check_table):
    table = make_table(1)
    with pytest.raises(DaeError, match="column 'region' has unseen categories in 100%"):
        check_table(table.assign(region=table.region.str[0]))
    with pytest.warns(UserWarning, match=r"column 'region' has unseen categories in 3\d%"):
        check_table(table.replace({"region": {"north": "N"}}))


def test_check_warns_of_empty_column_unless_mostly_missing_in_training(check_table):
    with pytest.warns(UserWarning) as warning_records:
        check_table(make_table(1).assign(temperature=np.nan, region=None, optional=np.nan))
    assert [str(warning.message).split("'")[1] for warning in warning_records] == [
        "temperature",
        "region",
    ]


def test_check_accepts_years_and_counters_beyond_training_range():
    years = np.random.default_rng(0).integers(2020, 2023, 1000)
    check_table = build_check(make_table(0).assign(year=years, day=500 + np.arange(1000) // 10))
    assert check_table(make_table(1).assign(year=2026, day=700 + np.arange(1000) // 10)) is None


def test_check_accepts_new_identifiers():
    def add_identifiers(table, prefix):
        return table.assign(customer_id=[f"{prefix}{index % 40}" for index in range(len(table))])

    check_table = build_check(add_identifiers(make_table(0), "A"))
    assert check_table(add_identifiers(make_table(1), "B")) is None


def test_shared_scaling_error_names_the_column_that_is_entirely_a_sentinel():
    training_table, shifted_table = (
        make_table(seed)[["glucose", "temperature"]] for seed in (0, 1)
    )
    with pytest.raises(DaeError, match=r"column 'temperature' is -999 in 100\.0%"):
        build_check(training_table, "shared")(shifted_table.assign(temperature=-999))


def test_shared_scaling_accepts_training_outliers_beyond_the_shared_range():
    table = make_table(0)[["glucose", "temperature"]]
    table.loc[:5, "glucose"] = 9999
    assert build_check(table, "shared")(table) is None


@pytest.mark.parametrize("scaling", ["shared", "none"])
@pytest.mark.parametrize("container", ["image", "array", "table"])
def test_check_accepts_high_intensities_in_rarely_nonzero_pixels(digits, container, scaling):
    def convert_images(images):
        rows = images.reshape(-1, 64).astype(float)
        return {"image": images, "array": rows, "table": pd.DataFrame(rows).add_prefix("p")}[
            container
        ]

    check_table, images = build_check(convert_images(digits.train.x), scaling), digits.test.x.copy()
    # In the training images, pixel (0, 0) is always 0, and pixel (1, 0) is at most 2.
    images[::4, :2, 0] = 16
    assert check_table(convert_images(images)) is None
    if container == "table":
        with pytest.raises(DaeError, match="column 'p8' is -999"):
            check_table(
                convert_images(images).assign(
                    p8=lambda frame: frame.p8.where(frame.index % 9 > 0, -999)
                )
            )


@pytest.mark.parametrize("chunk_size", [777, 5000, 20_000])
def test_input_sampler_keeps_evenly_spaced_rows(chunk_size):
    table = pd.DataFrame({"value": np.arange(20_000) / 2})
    sampler = InputSampler(prepare_splits(Dataset(Split(table)), Config()).preprocessor)
    for start in range(0, len(table), chunk_size):
        sampler.add_chunk(table[start : start + chunk_size])
    pd.testing.assert_frame_equal(sampler.rows, table[::8], check_index_type=False)
