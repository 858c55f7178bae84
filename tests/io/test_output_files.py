"""Tests the index of derived outputs, and the atomic replacement of output files."""

import os
import stat

import pandas as pd
import pytest

from dae_jax.io.files import write_atomically
from dae_jax.io.outputs import write_chunks
from dae_jax.io.table_files import open_table


@pytest.mark.parametrize("kept_columns", [{}, {"site": ["a", "b"]}])
def test_derived_output_writes_index_once(tmp_path, kept_columns):
    pd.DataFrame({"x": [1, 2]}, pd.Index(["a", "b"], name="site")).to_parquet(
        tmp_path / "t.parquet"
    )
    scores = pd.DataFrame(kept_columns | {"score": [0.5, 1.5]})
    write_chunks(
        tmp_path / "o.csv", iter([scores]), open_table(tmp_path / "t.parquet"), derived=True
    )
    assert (tmp_path / "o.csv").read_text() == "site,score\na,0.5\nb,1.5\n"


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o444])
def test_atomic_write_preserves_mode_and_symlink(tmp_path, mode):
    (target := tmp_path / "store" / "v1").parent.mkdir()
    target.write_text("old")
    target.chmod(mode)
    os.utime(target, (0, 0))
    (link := tmp_path / "o.csv").symlink_to(target)
    with write_atomically(link) as temporary_path:
        temporary_path.write_text("new")
        assert (
            stat.S_IMODE(temporary_path.stat().st_mode) == 0o600 and temporary_path.suffix == ".csv"
        )
    assert link.is_symlink() and target.read_text() == "new" and target.stat().st_mtime > 0
    assert stat.S_IMODE(target.stat().st_mode) == mode and list(target.parent.iterdir()) == [target]


def test_atomic_write_rejects_non_regular_file(tmp_path):
    os.mkfifo(pipe := tmp_path / "o.csv")
    with pytest.raises(OSError, match="Not a regular file"), write_atomically(pipe):
        pass
    assert pipe.is_fifo()
