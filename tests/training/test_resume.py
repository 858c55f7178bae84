import json
import math
import pickle
import re
import signal
import socket
import time

import jax
import numpy as np
import pandas as pd
import pytest

from dae_jax import Config, DaeError, load_model, save_model, train
from dae_jax.jobs.job import Job
from dae_jax.training import chunks, run_directory

TINY_CONFIG = Config(hidden=16, epochs=2)
# Runs the `dae` command with a checkpoint after every block.
CHECKPOINTING_SCRIPT = """
import sys
from dae_jax.cli.main import main
from dae_jax.training import run_directory
run_directory.CHECKPOINT_SECONDS = run_directory._INTERVAL_PER_SAVE_DURATION = 0
sys.exit(main())
"""
COMMAND = ["train", "--hidden=16", "--epochs=24", "--seeds=3", "--lam=10"]


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_resume_after_interrupt_in_every_stage_is_exact(digits, tmp_path, monkeypatch):
    config = Config(hidden=[16, 8], epochs=2, lam=10, seeds=3, finetune_epochs=2, dropout=[0, 0.2])
    monkeypatch.setattr(chunks, "compute_chunk_size", lambda *_: 2)
    expected = train(digits, config)
    monkeypatch.setattr(run_directory, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(run_directory, "_INTERVAL_PER_SAVE_DURATION", 0)
    fractions, stages, resumed_result = [0], set(), None

    def interrupt_on_progress(activity, fraction):
        assert fraction >= fractions[-1]
        if fraction > fractions[-1]:
            fractions.append(fraction)
            stages.add(activity)
            raise KeyboardInterrupt

    while resumed_result is None:
        try:
            resumed_result = train(digits, config, workdir=tmp_path, progress=interrupt_on_progress)
        except KeyboardInterrupt:
            assert len(fractions) < 50
    assert stages == {"layer 1", "layer 2", "fine-tuning"} and fractions[-1] == 1
    assert (resumed_result.rows, resumed_result.curves) == (expected.rows, expected.curves)
    jax.tree.map(np.testing.assert_array_equal, resumed_result.model.params, expected.model.params)


def send_signal_during_training(process, directory, signal_number):
    """Sends `signal_number` to `process` after three new checkpoints in `directory`.

    Returns the output of `process`.
    """

    def get_checkpoint_number():
        return max((int(path.name) for path in directory.glob("checkpoints/[0-9]*")), default=0)

    target_checkpoint, deadline = get_checkpoint_number() + 3, time.monotonic() + 200
    while (
        get_checkpoint_number() < target_checkpoint
        and process.poll() is None
        and time.monotonic() < deadline
    ):
        time.sleep(0.005)
    process.send_signal(signal_number)
    output = process.communicate()[0]
    assert not (directory / "results.csv").exists(), output
    return output


@pytest.fixture(scope="module")
def reference_directory(tmp_path_factory, python, succeeds):
    directory = tmp_path_factory.mktemp("reference")
    succeeds(python("-m", "dae_jax", *COMMAND, f"--workdir={directory}"))
    return directory


def assert_results_close(directory, reference_directory):
    actual, expected = (
        pd.read_csv(run_path / "results.csv") for run_path in (directory, reference_directory)
    )
    np.testing.assert_allclose(actual.valid_loss, expected.valid_loss, rtol=1e-4)
    np.testing.assert_allclose(actual.test_error, expected.test_error, atol=0.6)


@pytest.mark.slow
def test_resume_after_sigint_and_sigkill_is_exact(reference_directory, tmp_path, python, succeeds):
    command = ["-c", CHECKPOINTING_SCRIPT, *COMMAND, f"--workdir={tmp_path}"]
    output = send_signal_during_training(python(*command), tmp_path, signal.SIGINT)
    assert "same command to resume" in output and "Traceback" not in output
    send_signal_during_training(python(*command), tmp_path, signal.SIGKILL)
    succeeds(python("-m", "dae_jax", *command[2:]))
    for name in ("results.csv", "curves.csv", "model/description.json"):
        assert (tmp_path / name).read_text() == (reference_directory / name).read_text()


@pytest.mark.slow
def test_run_killed_on_four_devices_resumes_on_two_processes(
    reference_directory, tmp_path, python, succeeds
):
    command = [*COMMAND, f"--workdir={tmp_path}"]
    send_signal_during_training(
        python("-c", CHECKPOINTING_SCRIPT, *command, JAX_NUM_CPU_DEVICES="4"),
        tmp_path,
        signal.SIGKILL,
    )
    with socket.create_server(("127.0.0.1", 0)) as server:
        command += [f"--coordinator=127.0.0.1:{server.getsockname()[1]}", "--processes=2"]
    child_processes = [
        python("-m", "dae_jax", *command, f"--process_id={process_index}", JAX_NUM_CPU_DEVICES="1")
        for process_index in (0, 1)
    ]
    try:
        assert "on 2 × cpu" in "".join(map(succeeds, child_processes))
    finally:
        for child in child_processes:
            child.kill()
    assert_results_close(tmp_path, reference_directory)
    assert load_model(tmp_path).encode(np.zeros((1, 64))).shape == (1, 16)


@pytest.mark.slow
@pytest.mark.parametrize(("process_count", "device_count"), [(1, 4), (2, 1)])
def test_member_is_evaluated_once_on_its_training_device(
    process_count, device_count, reference_directory, tmp_path, python, succeeds
):
    script = """
import sys, jax
from dae_jax.cli.main import main
from dae_jax.jobs.job import Job
evaluate = Job.evaluate_run
def log_evaluation(job, settings, params):
    device_index = jax.process_index() + jax.local_devices().index(jax.device_put(0).device)
    sys.stdout.write(f"<seed {settings['seed']} at {device_index}>")
    return evaluate(job, settings, params)
Job.evaluate_run = log_evaluation
sys.exit(main())
"""
    with socket.create_server(("127.0.0.1", 0)) as server:
        cluster_flags = [f"--coordinator=127.0.0.1:{server.getsockname()[1]}", "--processes=2"]
    flag_lists = (
        [[*cluster_flags, f"--process_id={process_index}"] for process_index in (0, 1)]
        if process_count > 1
        else [[]]
    )
    command = "-c", script, *COMMAND, f"--workdir={tmp_path}"
    child_processes = [
        python(*command, *flags, JAX_NUM_CPU_DEVICES=str(device_count)) for flags in flag_lists
    ]
    try:
        evaluations = sorted(
            re.findall(r"<seed (\d) at (\d)>", "".join(map(succeeds, child_processes)))
        )
    finally:
        for child in child_processes:
            child.kill()
    assert evaluations == list(zip("012", "012" if device_count > 1 else "001", strict=True))
    assert_results_close(tmp_path, reference_directory)


@pytest.mark.slow
def test_single_run_shards_its_batch_over_devices(digits, python, succeeds):
    script = """
import dae_jax
from dae_jax.training import chunks
chunks._MIN_SHARDED_WORK, select_layout = 0, chunks.select_layout
def log_layout(*args, **kwargs):
    print(dict(select_layout(*args, **kwargs).mesh.shape))
    return select_layout(*args, **kwargs)
chunks.select_layout = log_layout
x = dae_jax.load_dataset("digits").train.x
print(dae_jax.train(x, dae_jax.Config(hidden=16, epochs=2)).rows[0]["valid_loss"])
"""
    *_, layout, loss = succeeds(python("-c", script, JAX_NUM_CPU_DEVICES="3")).splitlines()
    assert layout == "{'members': 1, 'rows': 3}"
    assert float(loss) == pytest.approx(
        train(digits.train.x, TINY_CONFIG).rows[0]["valid_loss"], rel=1e-5
    )


def test_conflicting_directory_is_rejected_and_unmodified(digits, tmp_path):
    x, run_path, unrelated_directory = digits.train.x, tmp_path / "run", tmp_path / "other"
    train(x, TINY_CONFIG, workdir=run_path)
    unrelated_directory.mkdir()
    (unrelated_directory / "config.json").write_text("{}")
    original_files = read_files(tmp_path)
    with pytest.raises(DaeError, match="epochs was 2, and is now 3"):
        train(x, Config(hidden=16, epochs=3), workdir=run_path)
    with pytest.raises(DaeError, match="data_fingerprint"):
        train(x[::-1], TINY_CONFIG, workdir=run_path)
    with pytest.raises(DaeError, match="other files"):
        train(x, TINY_CONFIG, workdir=unrelated_directory)
    with (
        Job(x, TINY_CONFIG).lock_directory(run_path),
        pytest.raises(DaeError, match="in use by another"),
    ):
        train(x, TINY_CONFIG, workdir=run_path)
    with pytest.raises(DaeError, match="not a model directory"):
        save_model(train(x, TINY_CONFIG).model, unrelated_directory)
    assert read_files(tmp_path) == original_files


def test_saved_and_pickled_models_preserve_tied_weights(digits, tmp_path):
    model = train(digits.train.x, TINY_CONFIG).model
    save_model(model, tmp_path)
    for restored_model in (load_model(tmp_path), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(
            restored_model.denoise(digits.test.x), model.denoise(digits.test.x)
        )
        assert list(restored_model.params["layers"][0]["decoder"]) == ["bias"]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_load_model_rejects_truncated_arrays_and_newer_format(digits, tmp_path):
    save_model(train(digits.train.x, TINY_CONFIG).model, tmp_path)
    description = json.loads((tmp_path / "description.json").read_text())
    for path, content in read_files(tmp_path / "arrays").items():
        if path.parent.name == "d":
            path.write_bytes(content[: len(content) // 2])
    with pytest.raises(DaeError, match="truncated or damaged"):
        load_model(tmp_path)
    (tmp_path / "description.json").write_text(
        json.dumps(description | {"format_version": math.inf})
    )
    with pytest.raises(DaeError, match="newer dae-jax"):
        load_model(tmp_path)
