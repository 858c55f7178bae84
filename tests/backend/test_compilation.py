import copyreg

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.layout import Layout

from dae_jax.backend import compilation
from dae_jax.backend.compilation import CachedJit
from dae_jax.backend.specs import spec_jit
from dae_jax.model import Binned

# A compiler that hangs cannot be interrupted, so this runs in a subprocess with a timeout.
TRAIN_TABLES_SCRIPT = """
import faulthandler, sys
import numpy as np, pandas as pd
import dae_jax

rng = np.random.default_rng(int(sys.argv[1]))
corruptions = ["swap", "mask", "mask_exact", "salt_pepper", "gaussian", "swap", "hide"]
widths = [rng.integers(low, high) for low, high in ((1, 16), (16, 24), (24, 64), (64, 130))]
cases = [(20, 1, "swap", 1)] + [
    (widths[i % 4], int(rng.integers(1, 4)), corruptions[i % 7], [1, 1, 1, 2, 5][i % 5])
    for i in (range(5), range(5, 20))[int(sys.argv[1])]
]
for numeric_count, categorical_count, corruption, seeds in cases:
    print(numeric_count, categorical_count, corruption, seeds, flush=True)
    faulthandler.dump_traceback_later(90, exit=True)
    table = pd.DataFrame(rng.normal(size=(700, numeric_count))).add_prefix("x")
    for column in range(categorical_count * (corruption != "gaussian")):
        table[f"c{column}"] = rng.choice(list("abcde")[: 2 + column], len(table))
    task = "impute" if corruption == "hide" else None
    config = dae_jax.Config(epochs=1, corruption=corruption, seeds=seeds, task=task)
    assert dae_jax.train(table, config).model.impute(table).shape == table.shape
"""


@pytest.mark.optimized
@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_train_compiles_for_varied_table_shapes(seed, python, succeeds):
    assert len(succeeds(python("-c", TRAIN_TABLES_SCRIPT, seed)).splitlines()) == (6, 16)[seed]


def test_spec_jit_compiles_once_for_different_traced_values():
    traces = []

    @spec_jit
    def compute_mean(likelihood, outputs):
        traces.append(1)
        return likelihood.mean(outputs)

    outputs = np.zeros((1, 2), "f4")
    means = [compute_mean(Binned(((0.0, knot),)), outputs).item() for knot in (2.0, 8.0)]
    assert means == [1, 4] and len(traces) == 1


def test_disk_cache_reuses_recovers_and_evicts_entries(tmp_path, monkeypatch):
    monkeypatch.setenv("DAE_CACHE_DIR", str(tmp_path))
    initial_config, x = dict(jax.config.values), np.arange(3, dtype=np.float32)
    double_first_argument, double_second_argument = (lambda x, y: x * 2), (lambda x, y: y * 2)
    assert CachedJit(double_first_argument)(x, -x).tolist() == [0, 2, 4]
    with monkeypatch.context() as patch:
        patch.setattr(jax.stages.Lowered, "compile", None)
        assert CachedJit(double_first_argument)(-x, x).tolist() == [0, -2, -4]
    assert CachedJit(double_second_argument)(x, -x).tolist() == [0, -2, -4]
    entries = list((tmp_path / "compiled").iterdir())
    assert len(entries) == 2 and jax.config.values == initial_config
    for entry in entries:
        entry.write_bytes(entry.read_bytes()[:-9])
    assert CachedJit(double_first_argument)(x, -x).tolist() == [0, 2, 4]
    monkeypatch.setattr(compilation, "MAX_CACHE_BYTES", 0)
    assert CachedJit(lambda x: x + 1)(x).tolist() == [1, 2, 3] and not any(
        entry.exists() for entry in entries
    )


def test_disk_cache_replaces_entry_with_flipped_bit(tmp_path, monkeypatch):
    monkeypatch.setenv("DAE_CACHE_DIR", str(tmp_path))
    x = np.arange(3, dtype=np.float32)
    CachedJit(jnp.negative)(x)
    (entry,) = (tmp_path / "compiled").iterdir()
    corrupted_bytes = bytearray(entry.read_bytes())
    corrupted_bytes[len(corrupted_bytes) // 2] ^= 1
    entry.write_bytes(corrupted_bytes)
    assert CachedJit(jnp.negative)(x).tolist() == [0, -1, -2]
    assert entry.read_bytes() != corrupted_bytes


def test_loaded_executable_returns_same_type_as_compiled_one(tmp_path, monkeypatch):
    monkeypatch.setenv("DAE_CACHE_DIR", str(tmp_path))
    compiled_result, loaded_result = (
        CachedJit(jnp.negative)(np.ones(3, np.float32)) for _ in range(2)
    )
    assert jax.typeof(loaded_result) == jax.typeof(compiled_result)
    assert type(Layout.AUTO) not in copyreg.dispatch_table
    double_input_three_times = CachedJit(
        lambda x: jax.lax.fori_loop(0, 3, lambda _, carry: 2 * carry, x)
    )
    assert double_input_three_times(loaded_result).tolist() == [-8, -8, -8]


def test_cache_key_distinguishes_large_constants():
    table, index = np.zeros(50_000, np.float32), np.int32(25_000)
    modified_table = np.where(np.arange(50_000) == index, 1, table)
    assert [
        CachedJit(jnp.asarray(array).__getitem__)(index) for array in (table, modified_table)
    ] == [0, 1]
