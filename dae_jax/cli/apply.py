"""Implements `dae encode`, `denoise`, `impute` and `predict`, which apply a model in chunks."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from absl import flags

from dae_jax.cli import common, denoise, options
from dae_jax.cli.change_report import ChangeReport
from dae_jax.cli.console import open_progress_bar
from dae_jax.cli.imputation_report import ImputationReport
from dae_jax.errors import DaeError
from dae_jax.io.parquet import ParquetTable
from dae_jax.preprocessing.input_check import InputSampler
from dae_jax.tables import value_formats
from dae_jax.tables.columns import match_columns
from dae_jax.tasks.imputation.inference import sample_completion
from dae_jax.tasks.state import require_network, validate_inputs
from dae_jax.trained_model import Model

_DRAW_COLUMN = "draw"


def run_apply_command(command: str, flag_values: flags.FlagValues) -> None:
    """Applies a model to --data, and writes the result to --output.

    Args:
        command: "encode", "denoise", "impute" or "predict".
        flag_values: The parsed flags of `command`.

    Raises:
        DaeError: If a flag, the model or the data is invalid.
    """
    common.require_flags(command, flag_values)
    loaded_model = common.load_stored_model(command, flag_values) if flag_values.model else None
    if command == "denoise" and (loaded_model is None or loaded_model.is_restoration):
        denoise.run_denoise_command(flag_values, loaded_model)
        return
    if getattr(flag_values, "layout", None):
        raise DaeError("--layout has no effect on a model of fixed-width rows: remove it.")
    output_path = common.validate_output_path(flag_values.output, flag_values.data)
    draw_count = getattr(flag_values, "draws", None)
    if draw_count is not None and draw_count < 1:
        raise DaeError(f"draws must be at least 1, not {draw_count}.")
    checked_model = loaded_model or _train_imputer(flag_values)
    require_network(checked_model)
    model, suffix, row_count = checked_model.unchecked(), output_path.suffix.lower(), 0
    imputation_report = ImputationReport(model.preprocessor)
    change_report = ChangeReport(output_path, flag_values.data)
    stream = common.open_input_stream(model, flag_values)
    chunks = stream.chunks
    if flag_values.check_inputs:
        chunks = _validate_chunks(checked_model, chunks)

    # From Parquet to Parquet, a string column keeps its type even if its values parse as numbers.
    typed_names: set[str] = set()
    if suffix == ".parquet" and isinstance(stream.table, ParquetTable):
        typed_names = stream.table.get_stored_names()

    def sample_chunks() -> Iterator[Any]:
        draw_chunks, report = chunks, imputation_report
        for index in range(draw_count or 0):
            if index:
                draw_chunks = common.open_input_stream(model, flag_values).chunks
                # Every draw has the same missing values, so only the first draw is reported.
                report = ImputationReport(model.preprocessor)
            rng = np.random.default_rng([flag_values.seed, index])
            sample_rows = functools.partial(sample_completion, model, draw_index=index, rng=rng)
            for chunk in draw_chunks:
                rows = report.impute_chunk(sample_rows, chunk)
                yield _add_draw_column(_convert_rows(rows, model, suffix, typed_names), index + 1)

    def process_chunk(chunk: Any) -> Any:
        if command == "predict":
            return _predict_chunk(model, chunk, suffix)
        if command == "encode":
            code = model.encode(chunk, flag_values.all_layers)
            return code if suffix == ".npy" else common.make_numbered_frame(code, "code_", 0)
        if command == "impute":
            rows = imputation_report.impute_chunk(model.impute, chunk)
        else:
            rows = change_report.denoise_chunk(model, chunk)
        return _convert_rows(rows, model, suffix, typed_names)

    def generate_outputs() -> Iterator[Any]:
        nonlocal row_count
        results = sample_chunks() if draw_count else map(process_chunk, chunks)
        total_row_count = stream.row_count and stream.row_count * (draw_count or 1)
        for row_slice, result in common.track_row_progress(results, total_row_count, command):
            row_count = row_slice.stop
            yield result

    common.write_output(
        output_path,
        generate_outputs(),
        stream.table,
        added=[_DRAW_COLUMN] * bool(draw_count),
        derived=command not in ("denoise", "impute"),
        # A text file of codes is read as a matrix, in which an index would be an extra feature.
        with_index=command != "encode" or suffix == ".parquet",
    )
    print(f"Wrote {row_count:,} rows to {output_path}")
    if command == "impute":
        print(imputation_report)
    if change_report.value_count:
        print(change_report.write_changes(stream.table))
    common.report_blank_rows(stream)


def _train_imputer(flag_values: flags.FlagValues) -> Model:
    """Returns an imputer trained on the --data rows, with the settings in `flag_values`."""
    # Imported lazily, so that applying a stored model does not import the training code.
    from dae_jax.jobs.plan import Plan
    from dae_jax.pipeline import run_plan
    from dae_jax.reporting import row_report

    config = dataclasses.replace(options.build_config(flag_values), task="impute")
    plan = Plan(common.load_unlabelled_dataset(flag_values), config)
    print(row_report.format_job(plan.get_job(0)), flush=True)
    with open_progress_bar() as progress:
        return run_plan(plan, progress=progress)[0].model.unchecked()


def _validate_chunks(model: Model, chunks: Iterator[Any]) -> Iterator[Any]:
    """Yields each of `chunks` unchanged, and validates a sample of their rows at the end.

    The validation raises `DaeError` if the sampled rows are outside the distribution of the
    training inputs of `model`.
    """
    # The first chunk of a sorted file is not representative, so it cannot be checked alone.
    sampler = InputSampler(model.preprocessor)
    for chunk in chunks:
        sampler.add_chunk(chunk)
        yield chunk
    validate_inputs(model, sampler.rows, "pass --nocheck_inputs")


def _predict_chunk(model: Model, chunk: Any, suffix: str) -> Any:
    """Predicts the label or numeric target of each row of `chunk`.

    Args:
        model: A model with a prediction head.
        chunk: The input rows.
        suffix: The extension of the output file.

    Returns:
        An array of predictions if `suffix` is ".npy". Otherwise, a frame with the predictions in
        the column `label` and, for a classifier, one probability column per class.
    """
    if suffix == ".npy":
        return model.predict(chunk)
    if model.classes is None:
        return pd.DataFrame({"label": model.predict(chunk)})
    probabilities, classes = model.predict_proba(chunk), np.asarray(model.classes)
    frame = pd.DataFrame(probabilities, columns=[f"p_{name}" for name in classes])
    return pd.concat([pd.Series(classes[probabilities.argmax(1)], name="label"), frame], axis=1)


def _convert_rows(rows: Any, model: Model, suffix: str, typed_names: set[str]) -> Any:
    """Converts `rows` to the types that the output format stores.

    Args:
        rows: An array or a frame of output rows.
        model: The model whose preprocessor parses the numeric columns.
        suffix: The extension of the output file.
        typed_names: The names of the columns that keep their dtype.

    Returns:
        The converted array or frame.
    """
    if not isinstance(rows, pd.DataFrame):
        return rows if suffix == ".npy" else common.make_numbered_frame(rows, "column_", 1)
    if suffix in (".npy", ".parquet"):
        # Typed formats store numbers where a text table had numeric strings.
        input_columns = model.preprocessor.adapt_to_frame(rows).input_columns
        numeric_columns = [column for column in input_columns if column.is_numeric]
        names = match_columns(rows, [column.name for column in numeric_columns])
        for column, name in zip(numeric_columns, names, strict=True):
            if not (value_formats.has_numeric_dtype(rows[name]) or name in typed_names):
                values = column.parse_values(rows[name])
                if (np.abs(values) >= 2**53).any() and column.is_integer:
                    continue  # Keep the strings, since float64 would lose precision.
                is_integer = column.is_integer and not (np.nan_to_num(values) % 1).any()
                rows[name] = pd.array(values, "Int64") if is_integer else values
    for name, series in rows.items() if suffix == ".npy" else ():
        # A numeric array cannot store strings, so integer identifiers are parsed too.
        is_text = not value_formats.has_numeric_dtype(series)
        if is_text and value_formats.match_pattern(series, r"(0|[1-9]\d{0,14})?").all():
            rows[name] = pd.array(value_formats.parse_numbers(series, "."), "Int64")
    return rows


def _add_draw_column(rows: Any, draw_number: int) -> Any:
    """Returns `rows` with a new first column whose values are `draw_number`."""
    if not isinstance(rows, pd.DataFrame):
        draw_numbers = np.full(len(rows), draw_number, np.uint16)
        return np.column_stack([draw_numbers, rows.reshape(len(rows), -1)])
    if _DRAW_COLUMN in rows:
        raise DaeError(f"The table has a column {_DRAW_COLUMN!r}, which --draws adds: rename it.")
    return pd.concat([pd.Series(draw_number, rows.index, name=_DRAW_COLUMN), rows], axis=1)
