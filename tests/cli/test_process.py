"""Tests process-level behaviour: signals, encodings, caches, full disks and distributed runs."""

import re
import signal
import socket
import time

import pandas as pd
import pytest

from dae_jax.backend import hardware
from dae_jax.cli import process
from dae_jax.cli.main import main

SHORT_TRAIN_COMMAND = ["train", "--hidden=8", "--epochs=2"]


def wait_for_output(child, timeout):
    try:
        return child.communicate(timeout=timeout)[0]
    finally:
        child.kill()


def test_sigint_terminates_native_code(python):
    script = """
import hashlib
from dae_jax.cli import main
def run_native_code():
    print(flush=True)
    hashlib.pbkdf2_hmac("sha512", b"", b"", 2**31 - 1)
main._dispatch_command = run_native_code
main.main()
"""
    child = python("-c", script)
    child.stdout.readline()
    time.sleep(0.5)
    child.send_signal(signal.SIGINT)
    assert "Interrupted" in wait_for_output(child, 15) and child.returncode == 130


def test_help_prints_with_ascii_encoding(python, succeeds):
    assert "--lam" in succeeds(python("-m", "dae_jax", "train", "--help", PYTHONIOENCODING="ascii"))


def test_terminal_control_sequences_in_table_are_escaped(tmp_path, capsys):
    table = pd.DataFrame({"a\x1b[2J": [1, None, 3] * 9, "b": ["x\x1b]0;t\x07", "y", "y"] * 9})
    table.to_csv(data := tmp_path / "t.csv", index=False)
    dense_flags = ["--architecture=dense", "--tied"]
    path_flags = [f"--data={data}", f"--workdir={tmp_path / 'run'}"]
    assert main([*SHORT_TRAIN_COMMAND, *dense_flags, *path_flags]) == 0
    assert main([*SHORT_TRAIN_COMMAND, f"--data={data}", "--label=absent"]) == 1
    main(["impute", f"--data={data}", f"--model={tmp_path / 'run'}", f"--output={tmp_path}/o.csv"])
    output = "".join(capsys.readouterr())
    assert output.count(r"a\x1b[2J") == 3 and "\x1b" not in output and "\x07" not in output


@pytest.mark.slow
def test_x64_mode_matches_float32_and_root_logger_is_unchanged(tmp_path, python, succeeds):
    script = f"""
import logging, sys, numpy as np, pandas as pd, dae_jax
digits = dae_jax.load_dataset("digits")
table = pd.DataFrame(digits.train.x[:, 3, 2:6] * 1.0).assign(kind=list("ab") * 720)
for data, settings in [
    (digits, dict(lam=5, corruption="mask_exact", seeds=2)),
    (digits, dict(corruption="gaussian", batch_norm=True, finetune_epochs=1, weight_decay=0.1)),
    (digits.train.x, dict(method="rbm")),
    (table, dict()),
]:
    result = dae_jax.train(data, dae_jax.Config(hidden=8, epochs=2, **settings))
    print(result.rows[0]["valid_loss"])
dae_jax.save_model(result.model, {str(tmp_path)!r} + "/" + sys.argv[1])
assert dae_jax.load_model({str(tmp_path)!r} + "/" + sys.argv[1]).encode(table).dtype == np.float32
assert not logging.root.handlers
"""
    children = [python("-c", script, flag, JAX_ENABLE_X64=flag) for flag in "01"]
    float32_losses, float64_losses = (
        [float(line) for line in succeeds(child).split()] for child in children
    )
    assert float64_losses[:3] == pytest.approx(float32_losses[:3], rel=1e-4)
    assert len(float64_losses) == 4
    # Muon rounds to bfloat16, which magnifies differences in the last bits.
    assert float64_losses[3] == pytest.approx(float32_losses[3], rel=1e-3)


@pytest.mark.slow
def test_corrupt_or_unwritable_compilation_cache_is_ignored(tmp_path, python, succeeds):
    def run_training(cache_directory, name):
        arguments = ["-m", "dae_jax", *SHORT_TRAIN_COMMAND, f"--workdir={tmp_path / name}"]
        output = succeeds(
            python(*arguments, DAE_CACHE_DIR=str(cache_directory), JAX_COMPILATION_CACHE_DIR=None)
        )
        assert "arning" not in output
        return (tmp_path / name / "results.csv").read_text()

    expected, entries = run_training(tmp_path, "first"), list((tmp_path / "compiled").iterdir())
    for entry in entries:
        entry.write_bytes(b"corrupt")
    assert entries and run_training(tmp_path, "second") == expected
    assert not any(entry.exists() and entry.read_bytes() == b"corrupt" for entry in entries)
    assert run_training(tmp_path / "first" / "results.csv", "third") == expected


@pytest.mark.slow
def test_full_disk_prints_one_error_line_and_leaves_no_partial_file(tmp_path, python):
    script = """
import resource, signal, sys
from dae_jax.cli.main import main
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000))
sys.exit(main())
"""
    child = python("-c", script, "train", "--epochs=1", f"--workdir={tmp_path}")
    output = wait_for_output(child, 200)
    assert child.returncode == 1 and "Traceback" not in output
    assert "disk has room" in output.splitlines()[-1] and not list(tmp_path.rglob(".partial*"))


def test_slurm_processes_are_detected_and_exit_on_sigterm(tmp_path, python):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    slurm_environment = {
        "SLURM_JOB_ID": "1",
        "SLURM_STEP_NODELIST": "127.0.0.1",
        "SLURM_NTASKS": "2",
        "SLURM_LOCALID": "0",
        "JAX_PLATFORMS": "cpu",
    }
    arguments = [
        "train",
        "--hidden=8",
        "--epochs=1000000",
        "--seeds=2",
        "--coordinator=auto",
        f"--workdir={tmp_path}",
    ]
    loopback_environment = {
        "JAX_COORDINATOR_PORT": port,
        "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}",
    }
    children = [
        python(
            "-m",
            "dae_jax",
            *arguments,
            **slurm_environment,
            **loopback_environment,
            SLURM_PROCID=process_id,
        )
        for process_id in "01"
    ]
    try:
        assert any("on 2 × cpu" in output for output in children[0].stdout)
        for child in children:
            child.terminate()
        assert [child.wait(15) for child in children] == [-signal.SIGTERM] * 2
    finally:
        for child in children:
            child.kill()


def test_all_gpus_stay_visible_unless_node_is_shared(python, succeeds):
    script = """
import os, socket, jax
from dae_jax.cli.process import initialize_distributed
slurm = dict(SLURM_JOB_ID="1", SLURM_STEP_NODELIST="a", SLURM_NTASKS="2", SLURM_PROCID="0")
exclusive_node = slurm | dict(SLURM_STEP_NUM_NODES="2", SLURM_LOCALID="0")
shared_node = slurm | dict(SLURM_STEP_NUM_NODES="1", SLURM_LOCALID="1")
mpi = dict(OMPI_MCA_orte_hnp_uri="0", OMPI_COMM_WORLD_RANK="0", OMPI_COMM_WORLD_LOCAL_RANK="0")
for variables in [
    exclusive_node,
    shared_node,
    shared_node | dict(SLURM_GPUS_PER_TASK="2"),
    exclusive_node | dict(JAX_LOCAL_DEVICE_IDS="2,3"),
    mpi | dict(OMPI_COMM_WORLD_LOCAL_SIZE="1"),
    mpi | dict(OMPI_COMM_WORLD_LOCAL_SIZE="2"),
]:
    os.environ.update(variables)
    jax.config.update("jax_cuda_visible_devices", "all")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    initialize_distributed(f"127.0.0.1:{port}", 1, None)
    print("visible:", jax.config.values["jax_cuda_visible_devices"])
    jax.distributed.shutdown()
    for name in variables:
        del os.environ[name]
"""
    visible_devices = re.findall(r"visible: (\S+)", succeeds(python("-c", script)))
    assert visible_devices == ["all", "1", "all", "2,3", "all", "0"]


@pytest.mark.parametrize(
    ("host", "resolved_address", "expected"),
    [
        ("node0", "127.0.1.1", None),
        ("node0", "192.0.2.1", "node0:5"),
        ("localhost", "127.0.0.1", "localhost:5"),
        ("127.0.0.1", "127.0.0.1", "127.0.0.1:5"),
    ],
)
def test_coordinator_binds_loopback_only_if_explicit(host, resolved_address, expected, monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: [(0, 0, 0, "", (resolved_address, 0))])
    assert process.select_bind_address(f"{host}:5") == expected


@pytest.mark.parametrize(
    ("cgroup_text", "files"),
    [
        ("0::/job/step", {"job/memory.max": "4096", "job/step/memory.max": "max"}),
        ("4:memory:/docker/abc\n1:cpu:/", {"memory/memory.limit_in_bytes": "4096"}),
    ],
)
def test_cgroup_memory_limit_is_detected(cgroup_text, files, tmp_path):
    for name, text in {
        "proc/self/cgroup": cgroup_text,
        **{f"sys/fs/cgroup/{relative_path}": content for relative_path, content in files.items()},
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert hardware.read_cgroup_memory_limits(tmp_path) == [4096]
