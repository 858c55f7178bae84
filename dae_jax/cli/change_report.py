"""The report of the values that `dae denoise` changed in a table."""

import pathlib
import shutil
import tempfile
import weakref
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from dae_jax.cli import common
from dae_jax.errors import escape_control_characters
from dae_jax.io.table_files import Table
from dae_jax.tables.columns import match_columns
from dae_jax.tasks.imputation import correction
from dae_jax.trained_model import Model

_MAX_PRINTED_CHANGES = 10
_STRING_FIELDS = [(name, pa.string()) for name in ("column", "old_value", "new_value")]
_SCHEMA = pa.schema([("row", pa.int64()), *_STRING_FIELDS])


class ChangeReport:
    """Records the values that a table model changes while it denoises the chunks of one input.

    The changes are buffered in a temporary file until `write_changes`, so that a failed command
    writes no report.

    Attributes:
        value_count: The number of values compared so far; 0 if the model is not a table model.
    """

    def __init__(self, output_path: pathlib.Path, input_name: str) -> None:
        self.value_count = self._row_count = self._imputed_count = self._replaced_count = 0
        self._preview_lines: list[str] = []
        self._output_path, self._input_name = output_path, input_name
        self._report_path = output_path.with_suffix(".changes.csv")

    def denoise_chunk(self, model: Model, chunk: Any) -> Any:
        """Returns `model.denoise(chunk)`, and records the values that differ from `chunk`."""
        denoised_rows = model.denoise(chunk)
        if not correction.is_applicable(model):
            return denoised_rows
        if isinstance(chunk, pd.DataFrame):
            self._record_changes(model, chunk, denoised_rows)
        elif isinstance(chunk, np.ndarray) and chunk.ndim == 2:
            names = [column.name for column in model.preprocessor.columns]
            names = names or [f"column_{index + 1}" for index in range(chunk.shape[1])]
            frames = (pd.DataFrame(array, columns=names) for array in (chunk, denoised_rows))
            self._record_changes(model, *frames)
        return denoised_rows

    def write_changes(self, source: Table | None) -> str:
        """Writes the recorded changes to a .changes.csv file next to the output file.

        Args:
            source: The input table whose CSV dialect the report uses, or None for the default
                dialect.

        Returns:
            A summary to print, with the counts of replaced and imputed values and the first
            `_MAX_PRINTED_CHANGES` replacements.
        """
        self._writer.close()
        self._buffer.seek(0)
        # The report contains table values, so its file mode must not be more permissive than the
        # mode of the output file.
        self._report_path.touch(0o600)
        changes = (batch.to_pandas() for batch in pa.ipc.open_stream(self._buffer))
        common.write_output(self._report_path, changes, source, derived=True, with_index=False)
        shutil.copymode(self._output_path, self._report_path)
        counts_text = f"replaced {self._replaced_count:,} and imputed {self._imputed_count:,}"
        lines = [f"Of {self.value_count:,} values, {counts_text}", *self._preview_lines]
        if omitted_count := self._replaced_count - len(self._preview_lines):
            lines.append(f"  and {omitted_count:,} more")
        lines.append(f"Wrote every change to {self._report_path}")
        return "\n".join(map(escape_control_characters, lines))

    def _record_changes(self, model: Model, old_rows: pd.DataFrame, new_rows: pd.DataFrame) -> None:
        if not self.value_count:
            common.validate_output_path(str(self._report_path), self._input_name)
            self._buffer = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._buffer.close)
            self._writer = pa.ipc.new_stream(self._buffer, _SCHEMA)
        columns = model.preprocessor.adapt_to_frame(old_rows).observed_columns
        matched_names = match_columns(old_rows, [column.name for column in columns])
        columns_by_name = dict(zip(matched_names, columns, strict=True))
        column_names = [name for name in old_rows if name in columns_by_name]
        column_masks = [columns_by_name[name].find_missing(old_rows[name]) for name in column_names]
        old_values = old_rows[column_names].to_numpy(object, na_value=None)
        new_values = new_rows[column_names].to_numpy(object, na_value=None)
        row_indices, column_indices = changed_indices = np.nonzero(old_values != new_values)
        changes = [
            (self._row_count + row_indices + 1).tolist(),
            [str(column_names[index]) for index in column_indices],
            [None if value is None else str(value) for value in old_values[changed_indices]],
            [None if value is None else str(value) for value in new_values[changed_indices]],
        ]
        self._writer.write_batch(pa.record_batch(changes, schema=_SCHEMA))
        replaced_indices = np.flatnonzero(~np.column_stack(column_masks)[changed_indices])
        for index in replaced_indices[: _MAX_PRINTED_CHANGES - len(self._preview_lines)]:
            values = (field[index] for field in changes)
            self._preview_lines.append("  Row {}: {} from {} to {}".format(*values))
        self._row_count += len(old_rows)
        self.value_count += old_values.size
        self._imputed_count += len(row_indices) - len(replaced_indices)
        self._replaced_count += len(replaced_indices)
