"""Prefixes an apostrophe to text that a spreadsheet would evaluate as a formula."""

import dataclasses

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dae_jax.tables.value_formats import ANY_NUMBER_PATTERN, match_pattern

_EXECUTABLE_PATTERN = r"\s*(=|[+\-@][\s\S]*[(|!])[\s\S]*"
_FORMULA_PREFIX_PATTERN = r"(\s*[=+\-@][\s\S]|[\t\r])[\s\S]*"
# Numbers and dashes. Most are plain negative numbers, so that cheaper pattern is applied first.
_SAFE_PATTERNS = (r"-\d+\.?\d*", rf"\s*({ANY_NUMBER_PATTERN})\s*|[- ]*")


@dataclasses.dataclass
class FormulaGuard:
    """Escapes the values in one output file that a spreadsheet would evaluate as formulas.

    Attributes:
        is_text_source: Whether the input was a text table, which a spreadsheet could already
            open. If so, only values that could execute code are escaped.
        escaped_count: The number of values escaped so far.
    """

    is_text_source: bool
    escaped_count: int = 0

    def apply(self, text: pa.Array) -> pa.Array:
        """Returns `text` with an apostrophe before each formula."""
        formula_pattern = _EXECUTABLE_PATTERN if self.is_text_source else _FORMULA_PREFIX_PATTERN
        is_formula = match_pattern(text, formula_pattern).copy()
        for safe_pattern in () if self.is_text_source else _SAFE_PATTERNS:
            if len(indices := np.flatnonzero(is_formula)):
                is_formula[indices] = ~match_pattern(text.take(indices), safe_pattern)
        if not is_formula.any():
            return text
        self.escaped_count += int(is_formula.sum())
        return pc.if_else(is_formula, pc.utf8_replace_slice(text, 0, 0, "'"), text)

    def escape_fields(self, fields: list[str]) -> list[str]:
        """Returns the `fields` of one record with an apostrophe before each formula."""
        return self.apply(pa.array(fields, pa.string())).to_pylist()
