import json
import os
import shutil
import signal
import time
import types

import numpy as np
import pytest

from dae_jax.io import storage
from dae_jax.training import run_directory


@pytest.mark.parametrize("operation", ["load", "save", "removal"])
def test_sigint_during_checkpoint_io_raises_keyboard_interrupt(
    operation, tmp_path, monkeypatch, request
):
    # A shell's background job starts with Ctrl-C ignored.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous_handler))
    checkpoints = run_directory.CheckpointStore(tmp_path)
    checkpoints.save(lambda: {"weights": np.zeros(1)})
    patch_target = (
        (shutil, "rmtree") if operation == "removal" else (storage, "_create_checkpointer")
    )
    function = getattr(*patch_target)

    def call_with_sigint(*arguments, **options):
        """Sends SIGINT to this process, and then returns `function(*arguments, **options)`.

        A `KeyboardInterrupt` that is not deferred becomes an `OSError`, as it can in the cleanup
        code of `shutil.rmtree` or of an event loop.
        """
        if operation != "removal" or arguments == (tmp_path / "1",):
            try:
                os.kill(os.getpid(), signal.SIGINT)
                time.sleep(0.05)
            except KeyboardInterrupt:
                raise OSError("Bad file descriptor") from None
        return function(*arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(*patch_target, call_with_sigint)
        if operation == "load":
            checkpoints.load_latest(dict)
        else:
            checkpoints.save(lambda: {"weights": np.ones(1)})
    assert checkpoints.load_latest(dict)["state"]["weights"].tolist() == [
        0 if operation == "load" else 1
    ]


def test_checkpoint_interval_is_capped_after_suspended_save(tmp_path, monkeypatch):
    clock, save_times = types.SimpleNamespace(now=0), []
    monkeypatch.setattr(run_directory, "time", types.SimpleNamespace(monotonic=lambda: clock.now))

    def get_state_after_one_hour():
        save_times.append(clock.now)
        clock.now += 3600
        return {"weights": np.zeros(1)}

    checkpoints = run_directory.CheckpointStore(tmp_path)
    checkpoints.save(get_state_after_one_hour)
    for _ in range(3):
        clock.now += 300
        checkpoints.save_if_due(get_state_after_one_hour)
    assert save_times == [0, 3600 + 900]


def test_first_checkpoint_interval_scales_with_state_size(tmp_path, monkeypatch):
    clock, save_times = types.SimpleNamespace(now=0), []
    monkeypatch.setattr(run_directory, "time", types.SimpleNamespace(monotonic=lambda: clock.now))
    checkpoints = run_directory.CheckpointStore(tmp_path)
    for clock.now in (6, 400, 501):
        checkpoints.save_if_due(
            lambda: save_times.append(clock.now) or {"a": np.zeros(1)}, 3 * 10**9
        )
    assert save_times == [501]


def test_config_json_stores_format_version_outside_identity(tmp_path):
    identity = {"data_fingerprint": "0", "upper_layers": []}
    path = tmp_path / "config.json"
    with run_directory.lock_run_directory(
        tmp_path, identity, ["epochs"], lambda stored_config, _: stored_config
    ):
        config = json.loads(path.read_text())
    assert config == identity | {"given": ["epochs"], "format_version": storage.FORMAT_VERSION}
    path.write_text(json.dumps(config | {"format_version": 4}))
    with run_directory.lock_run_directory(
        tmp_path, identity, [], lambda stored_config, _: stored_config
    ):
        assert json.loads(path.read_text())["format_version"] == 4
