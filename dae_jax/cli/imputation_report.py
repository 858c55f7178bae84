"""The summary that `dae impute` prints of imputed and remaining missing values."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from dae_jax.errors import GapsWarning, escape_control_characters
from dae_jax.io.rows import read_dense_rows
from dae_jax.preprocessing.preprocessor import Preprocessor
from dae_jax.preprocessing.write_back import get_imputed_columns
from dae_jax.tables.columns import Column, match_columns, normalize_name
from dae_jax.tables.value_formats import convert_to_text

_MAX_PRINTED_COLUMNS = 60


class ImputationReport:
    """Counts missing values over the chunks of one input; `str(report)` formats the counts."""

    def __init__(self, preprocessor: Preprocessor) -> None:
        self._preprocessor = preprocessor
        # The counts are keyed by column name ("" for an array), then by missing-value token.
        self._imputed_counts: dict[str, Counter[str]] = defaultdict(Counter)
        self._remaining_counts: Counter[str] = Counter()

    def impute_chunk(self, impute: Callable[[Any], Any], chunk: Any) -> Any:
        """Returns `impute(chunk)`, and counts the imputed and the remaining missing values."""
        with warnings.catch_warnings(record=True) as caught_warnings:
            warnings.simplefilter("always", GapsWarning)
            imputed_rows = impute(chunk)
        for warning in caught_warnings:
            if isinstance(warning.message, GapsWarning):
                self._remaining_counts.update(warning.message.counts)
            else:
                warnings.warn(warning.message, stacklevel=1)
        self._count_imputed_values(chunk)
        return imputed_rows

    def _count_imputed_values(self, chunk: Any) -> None:
        preprocessor = self._preprocessor
        if not (preprocessor.columns and isinstance(chunk, pd.DataFrame)):
            rows = read_dense_rows(preprocessor.parse_values(chunk), slice(None))
            values = preprocessor.get_numeric_values(rows)
            imputed_mask = np.delete(np.isnan(values), preprocessor.unobserved_indices, 1)
            self._imputed_counts[""]["missing"] += int(imputed_mask.sum())
            return
        columns = get_imputed_columns(preprocessor.adapt_to_frame(chunk))
        names = match_columns(chunk, [column.name for column in columns])
        for column, name in zip(columns, names, strict=True):
            if len(missing_values := chunk[name][column.find_missing(chunk[name])]):
                for entry in convert_to_text(missing_values).value_counts().to_pylist():
                    token = repr(entry["values"]) if entry["values"] else "empty"
                    self._imputed_counts[str(name)][token] += entry["counts"]

    def __str__(self) -> str:
        imputed_count = sum(counts.total() for counts in self._imputed_counts.values())
        lines = [f"Imputed {imputed_count:,} values"]
        # A non-empty missing-value token may have been a real value, so it is always printed.
        printed_counts = {
            name: counts
            for i, (name, counts) in enumerate(self._imputed_counts.items())
            if name and (i < _MAX_PRINTED_COLUMNS or set(counts) != {"empty"})
        }
        for name, counts in printed_counts.items():
            entries = (f"{count:,} {token}" for token, count in counts.items())
            lines.append(f"  {name}: {', '.join(entries)}")
        if omitted_count := len(self._imputed_counts.keys() - {""}) - len(printed_counts):
            lines.append(f"  and empty values in {omitted_count} more columns")
        if any(set(counts) != {"empty"} for counts in printed_counts.values()):
            lines.append("If one of those is a real value, train with --missing listing the rest.")
        return "\n".join(map(escape_control_characters, lines + self._format_remaining_counts()))

    def _format_remaining_counts(self) -> list[str]:
        if not self._remaining_counts:
            return []
        if not self._preprocessor.columns:
            return [str(GapsWarning(self._remaining_counts))]
        columns = {normalize_name(column.name): column for column in self._preprocessor.columns}
        lines, forceable_names = ["Not imputed:"], []
        for name, count in self._remaining_counts.items():
            unknown_column = Column(name, exclusion_reason="not in the model")
            column = columns.get(normalize_name(name), unknown_column)
            reason = column.exclusion_reason or column.not_imputed_reason
            reason = reason or "no observed value in training"
            lines.append(f"  {name}: {count:,} missing ({reason})")
            forceable_names += [name] * bool(column.not_imputed_reason)
        if forceable_names:
            lines.append(f"--force_impute=NAME,… imputes any of: {', '.join(forceable_names)}")
        return lines
