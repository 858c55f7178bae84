"""Appends the results of `benchmarks.accelerator` to its output files, and summarises them."""

import dataclasses
import json
import pathlib
from typing import Any

import pandas as pd

from dae_jax.reporting import tables

RESULT_FILE = "results.jsonl"


@dataclasses.dataclass(frozen=True)
class ResultWriter:
    """Appends the results of `case` to the files in `directory`."""

    directory: pathlib.Path
    case: str

    def append_text(self, file_name: str, text: str) -> None:
        """Appends `text` and a newline to the file `file_name`."""
        with (self.directory / file_name).open("a", encoding="utf-8") as file:
            file.write(text + "\n")

    def append_row(self, row_type: str, **values: Any) -> None:
        """Appends `values` to `RESULT_FILE` as a JSON object whose `type` is `row_type`."""
        row = {"type": row_type, "case": self.case} | values
        self.append_text(RESULT_FILE, json.dumps(row, default=float))

    def append_profile(self, title: str, totals: dict[str, Any], rows: list[Any]) -> None:
        """Appends the `totals` and the detailed `rows` of the profile `title`."""
        self.append_row(title, **totals)
        heading = f"## {self.case}: {title}\n\n{_format_value(totals)}\n"
        self.append_text("profiles.md", f"{heading}\n{tables.format_markdown(rows)}")


def format_summary(directory: pathlib.Path) -> str:
    """Returns Markdown tables of the statuses, profiles and median times in `directory`.

    `ratio` is a row's time divided by the time of dae-jax in the same case without a variant.
    """
    rows = [json.loads(line) for line in (directory / RESULT_FILE).read_text().splitlines()]
    sections = []
    for row_type in ("status", "host", "device", "time"):
        frame = pd.DataFrame([row for row in rows if row["type"] == row_type])
        if len(frame):
            frame = _aggregate_times(frame) if row_type == "time" else frame.drop(columns="type")
            sections.append(tables.format_markdown(frame.map(_format_value).to_dict("records")))
    return "\n".join(sections)


def _aggregate_times(frame: pd.DataFrame) -> pd.DataFrame:
    """Returns one row for each case and implementation in `frame`, which has one for each round."""
    times = (
        frame.groupby(["case", "who"], sort=False)
        .agg(seconds=("seconds", "median"), metrics=("metrics", "last"))
        .reset_index()
    )
    reference_seconds = times[times["who"] == "dae-jax"].set_index("case")["seconds"]
    base_cases = times["case"].str.partition("@")[0]
    times.insert(3, "ratio", times["seconds"] / base_cases.map(reference_seconds))
    return times.sort_values("case", kind="stable")


def _format_value(value: Any) -> str:
    """Formats a float `value` with four significant digits, and a dict as name=value pairs."""
    if isinstance(value, dict):
        return " ".join(f"{name}={_format_value(item)}" for name, item in value.items())
    return f"{value:.4g}" if isinstance(value, float) else str(value)
