"""Tests the parsing, formatting and modelling of dates, times and durations."""

import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from dae_jax import Config, DaeError, Dataset, Split, train
from dae_jax.preprocessing.splits import prepare_splits
from dae_jax.preprocessing.write_back import write_back_frame

TIMESTAMPS = pd.Series(
    pd.date_range("2023-01-05 09:05", periods=40, freq="13D") + pd.to_timedelta(np.arange(40), "h")
)


def fit_preprocessor(frame, **settings):
    return prepare_splits(Dataset(Split(frame)), Config(valid_size=0, **settings)).preprocessor


def mask_and_restore_series(series):
    """Returns `series` after every third value is masked and then written back from seconds.

    The seconds are parsed from the unmasked `series`, so the result tests only the formatting.
    """
    frame = pd.DataFrame({"time": series})
    preprocessor, masked_frame = (
        fit_preprocessor(frame),
        frame.mask(np.arange(40)[:, None] % 3 == 1),
    )
    assert preprocessor.columns[0].time_format
    return write_back_frame(
        masked_frame,
        preprocessor.parse_values(frame),
        preprocessor,
        preprocessor.parse_values(masked_frame),
    ).time


@pytest.mark.parametrize(
    "time_format",
    [
        "%Y-%m-%d", "%Y-%m-%dT%H:%M:%SZ", "%Y-%m-%d %H:%M:%S.250+05:30", "%Y/%m/%d %H:%M",
        "%d.%m.%Y", "%d/%m/%y", "%y-%m-%d", "%m/%d/%Y %I:%M %p", "%d-%b-%y", "%B %d, %Y",
        "%d %b %Y", "%H:%M", "%Y-%m-%d %H:%M:%S UTC", "%d %b %Y %H:%M GMT", "%Y-%m-%d %H:%M:%S+02",
        "%Y-%m-%d %H:%M:%S -0500",
    ],
)  # fmt: skip
def test_imputed_timestamps_keep_text_format(time_format):
    text = TIMESTAMPS.dt.strftime(time_format)
    assert mask_and_restore_series(text).tolist() == text.tolist()
    if time_format != "%H:%M":
        days = (
            fit_preprocessor(text.to_frame("time")).parse_values(text.to_frame("time"))[:, 0]
            / 86400
        )
        np.testing.assert_allclose(
            days, (TIMESTAMPS - pd.Timestamp(0)) / pd.Timedelta("1D"), atol=1
        )


def test_imputed_dates_omit_leading_zeros_if_source_does():
    text = pd.Series(
        [f"{date.month}/{date.day}/{date.year} {date.hour}:{date.minute:02}" for date in TIMESTAMPS]
    )
    assert mask_and_restore_series(text).tolist() == text.tolist()


@pytest.mark.parametrize(
    "series",
    [
        TIMESTAMPS,
        TIMESTAMPS.dt.tz_localize("Asia/Tokyo"),
        TIMESTAMPS.dt.date,
        TIMESTAMPS.dt.time,
        TIMESTAMPS - TIMESTAMPS[0],
        TIMESTAMPS.dt.date.astype(pd.ArrowDtype(pa.date32())),
        TIMESTAMPS.astype(pd.ArrowDtype(pa.timestamp("ms"))),
    ],
    ids=lambda series: f"{series.dtype}-{type(series[0]).__name__}",
)
def test_temporal_dtypes_are_preserved(series):
    pd.testing.assert_series_equal(mask_and_restore_series(series), series, check_names=False)


def test_ambiguous_date_order_requires_dayfirst_or_unambiguous_column():
    frame = pd.DataFrame({"due": ["01/02/2024", "03/04/2024"] * 5})
    with pytest.raises(DaeError, match="'01/02/2024' may have the day or the month first"):
        fit_preprocessor(frame)
    expected_seconds = datetime.datetime(2024, 2, 1, tzinfo=datetime.UTC).timestamp()
    assert fit_preprocessor(frame, dayfirst=True).low[0] == expected_seconds
    assert fit_preprocessor(frame, dayfirst=False).low[0] == expected_seconds - 30 * 86400
    assert fit_preprocessor(frame.assign(paid="25/12/2024")).low[0] == expected_seconds


def test_preprocessor_parses_other_formats_and_reports_invalid_date():
    days = TIMESTAMPS.dt.floor("D").to_frame("time")
    preprocessor = fit_preprocessor(days)
    for time_format in ("%Y-%m-%d", "%d.%m.%Y", "%m/%d/%Y"):
        text = days.time.dt.strftime(time_format).to_frame()
        np.testing.assert_array_equal(
            preprocessor.parse_values(text), preprocessor.parse_values(days)
        )
    text.loc[5, "time"] = "soon"
    with pytest.raises(DaeError, match="contains dates or times, but also 'soon'"):
        preprocessor.parse_values(text)


def test_model_handles_weekdays_rare_categories_and_future_dates():
    rng = np.random.default_rng(0)
    day = pd.Series(pd.Timestamp("2022-01-01") + pd.to_timedelta(rng.integers(700, size=2500), "D"))
    shop = np.where(
        rng.random(2500) < 0.6, rng.integers(700, size=2500), rng.integers(3, size=2500)
    )
    complete_frame = pd.DataFrame(
        {
            "day": day,
            "open": np.where(day.dt.day_of_week < 5, "yes", "no"),
            "shop": [f"s{shop_id}" for shop_id in shop],
        }
    )
    masked_frame = complete_frame.mask(rng.random(complete_frame.shape) < 0.15)
    config = Config(width=32, hidden=32, depth=1, ensemble=1, epochs=30)
    model = train(masked_frame, config).model
    future_frame = complete_frame.assign(day=complete_frame.day + pd.Timedelta(weeks=150))
    assert (model.impute(future_frame.assign(open=None)).open == complete_frame.open).mean() > 0.98
    assert model.score(future_frame).mean() < 1.5 * model.score(complete_frame).mean()
    assert (model.denoise(future_frame).day == future_frame.day).all()

    imputed_frame, (sampled_frame,), missing_mask = (
        model.impute(masked_frame),
        model.sample(masked_frame, 1),
        masked_frame.shop.isna(),
    )
    assert (imputed_frame.day == imputed_frame.day.dt.floor("D")).all()
    assert imputed_frame.shop[missing_mask].isin(["s0", "s1", "s2"]).mean() > 0.9
    assert (
        sampled_frame.shop[missing_mask].nunique() > 100
        and sampled_frame.shop.isin(complete_frame.shop).all()
    )
    pd.testing.assert_frame_equal(sampled_frame.mask(masked_frame.isna()), masked_frame)
