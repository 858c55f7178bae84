"""Baselines for `benchmarks.imputation`. Each returns a table with its missing values imputed.

`SEARCH_GRIDS` lists the settings that were searched for each baseline. The default arguments of
each function are the settings with the best validation score.
"""

import warnings
from typing import Any

import numpy as np
import pandas as pd
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor


def _cast_to_categorical(table: pd.DataFrame) -> pd.DataFrame:
    """Returns `table` with its non-numeric columns cast to the category dtype."""
    return table.astype(dict.fromkeys(table.select_dtypes(exclude="number"), "category"))


def impute_lightgbm(
    incomplete_table: pd.DataFrame, leaves: int = 15, features: float = 0.7
) -> pd.DataFrame:
    """Returns `incomplete_table` imputed by one LightGBM model per incomplete column.

    Each model's predictors are the other columns, with their values still missing. Early stopping
    uses an eighth of the column's observed rows. `leaves` and `features` set `num_leaves` and
    `feature_fraction`; these parameter names appear in the recorded results.
    """
    import lightgbm

    typed_table, imputed_table = _cast_to_categorical(incomplete_table), incomplete_table.copy()
    # Larger trees are more accurate on larger tables.
    leaves = leaves if len(incomplete_table) < 5000 else max(leaves, 31)
    for name in incomplete_table.columns[incomplete_table.isna().any()]:
        series, predictors = typed_table[name], typed_table.drop(columns=name)
        is_categorical = series.dtype == "category"
        observed_indices = np.random.default_rng(0).permutation(np.flatnonzero(series.notna()))
        y = series.cat.codes if is_categorical else series
        valid_dataset, train_dataset = (
            lightgbm.Dataset(predictors.iloc[indices], y.iloc[indices])
            for indices in np.split(observed_indices, [len(observed_indices) // 8])
        )
        settings: Any = {"learning_rate": 0.07, "num_leaves": leaves, "feature_fraction": features}
        if is_categorical:
            class_count = len(series.cat.categories)
            settings |= {"objective": "multiclass", "num_class": class_count, "lambda_l2": 1}
        early_stopping = lightgbm.early_stopping(30, verbose=False)
        booster = lightgbm.train(
            settings | {"verbose": -1},
            train_dataset,
            600,
            [valid_dataset],
            callbacks=[early_stopping],
        )
        predictions = np.asarray(booster.predict(predictors[series.isna()]))
        imputed_table.loc[series.isna(), name] = (
            series.cat.categories[predictions.argmax(1)] if is_categorical else predictions
        )
    return imputed_table


def impute_miceforest(
    incomplete_table: pd.DataFrame, iterations: int = 3, boosted: bool = True
) -> pd.DataFrame:
    """Returns `incomplete_table` imputed by `iterations` rounds of miceforest.

    `boosted` selects gradient boosting instead of random forests. Mean matching is disabled,
    because its sampling noise increases the error of a point estimate.
    """
    import miceforest

    # miceforest requires column names without spaces, and a RangeIndex.
    renamed_table = _cast_to_categorical(incomplete_table).set_axis(
        [f"c{i}" for i in range(incomplete_table.shape[1])], axis=1
    )
    with warnings.catch_warnings(action="ignore"):
        kernel = miceforest.ImputationKernel(
            renamed_table.reset_index(drop=True),
            mean_match_candidates=0,
            random_state=0,
            save_all_iterations_data=False,
        )
        kernel.mice(iterations, **_BOOSTING_SETTINGS if boosted else {})
    return (
        kernel.complete_data()
        .set_axis(incomplete_table.columns, axis=1)
        .set_axis(incomplete_table.index)
    )


def impute_missforest(
    incomplete_table: pd.DataFrame, iterations: int = 4, min_samples_leaf: int = 1
) -> pd.DataFrame:
    """Returns `incomplete_table` imputed by MissForest (Stekhoven and Bühlmann, 2012).

    It runs `iterations` rounds of scikit-learn's random forests with `min_samples_leaf`.
    """
    typed_table, missing_mask = (
        _cast_to_categorical(incomplete_table),
        incomplete_table.isna().to_numpy(),
    )
    categorical_mask = [series.dtype == "category" for _, series in typed_table.items()]
    x = np.column_stack(
        [
            series.fillna(series.mode()[0]).cat.codes
            if is_categorical
            else series.fillna(series.mean())
            for is_categorical, (_, series) in zip(
                categorical_mask, typed_table.items(), strict=True
            )
        ]
    ).astype(float)
    for i in [i for i in np.argsort(missing_mask.sum(0)) if missing_mask[:, i].any()] * iterations:
        forest_type = RandomForestClassifier if categorical_mask[i] else RandomForestRegressor
        forest = forest_type(
            50, max_features="sqrt", min_samples_leaf=min_samples_leaf, n_jobs=-1, random_state=0
        )
        predictors, is_missing = np.delete(x, i, 1), missing_mask[:, i]
        x[is_missing, i] = forest.fit(predictors[~is_missing], x[~is_missing, i]).predict(
            predictors[is_missing]
        )
    return pd.DataFrame(
        {
            name: series.cat.categories[x[:, i].astype(int)] if categorical_mask[i] else x[:, i]
            for i, (name, series) in enumerate(typed_table.items())
        },
        incomplete_table.index,
    )


def impute_midas(
    incomplete_table: pd.DataFrame, corrupt_rate: float = 0.4, dropout: float = 0.1
) -> pd.DataFrame:
    """Returns `incomplete_table` imputed by MIDAS (Lall and Robinson, 2022).

    Each value is the mean or mode of ten draws. `corrupt_rate` is the input masking probability,
    and `dropout` is the dropout probability of the hidden layers.
    """
    from midas2.model import MIDAS

    renamed_table = _cast_to_categorical(incomplete_table).set_axis(
        [f"c{i}x" for i in range(incomplete_table.shape[1])], axis=1
    )
    numeric_columns = renamed_table.select_dtypes("number")
    scaled_table = renamed_table.assign(
        **(numeric_columns - numeric_columns.mean()) / numeric_columns.std()
    ).reset_index(drop=True)
    model, epochs = MIDAS(dropout_prob=dropout), 600_000 // max(len(incomplete_table), 8000)
    model.fit(
        scaled_table,
        epochs=epochs,
        batch_size=256,
        lr=0.002,
        corrupt_rate=corrupt_rate,
        seed=0,
        verbose=False,
    )
    draws = list(model.transform(m=10))
    imputed_columns = {}
    for name in renamed_table:
        values = pd.concat([draw[name] for draw in draws], axis=1, ignore_index=True)
        if name in numeric_columns:
            imputed_columns[name] = (
                values.mean(axis=1) * numeric_columns[name].std() + numeric_columns[name].mean()
            )
        else:
            categories = renamed_table[name].cat.categories
            imputed_columns[name] = categories[
                np.argmax(
                    [(values.astype(str) == category).sum(axis=1) for category in categories], 0
                )
            ]
    return (
        pd.DataFrame(imputed_columns)
        .set_axis(incomplete_table.columns, axis=1)
        .set_axis(incomplete_table.index)
    )


BASELINE_IMPUTERS: dict[str, Any] = {
    "LightGBM": impute_lightgbm,
    "miceforest": impute_miceforest,
    "MissForest": impute_missforest,
    "MIDAS": impute_midas,
}
_BOOSTING_SETTINGS = {
    "boosting": "gbdt",
    "learning_rate": 0.1,
    "num_iterations": 60,
    "num_leaves": 31,
    "lambda_l2": 1,
}
SEARCH_GRIDS: dict[str, list[dict[str, Any]]] = {
    "LightGBM": [
        {"leaves": 31, "features": 1.0},
        {"leaves": 31, "features": 0.7},
        {"leaves": 15, "features": 0.7},
    ],
    "miceforest": [
        {"iterations": iteration_count, "boosted": is_boosted}
        for iteration_count, is_boosted in ((1, False), (3, False), (3, True))
    ],
    "MissForest": [
        {"iterations": 2, "min_samples_leaf": 5},
        {"iterations": 4, "min_samples_leaf": 5},
        {"iterations": 4, "min_samples_leaf": 1},
    ],
    "MIDAS": [
        {"corrupt_rate": corruption_rate, "dropout": dropout_rate}
        for corruption_rate, dropout_rate in ((0.8, 0.5), (0.4, 0.1), (0.2, 0.2))
    ],
}
