"""Times and profiles dae-jax beside tuned PyTorch on a GPU, within eight minutes.

    python -m benchmarks.accelerator --data_dir=DIR --output=runs/accelerator

Each case has its own process. The processes compile in parallel, and are then timed one at a time.
docs/performance.md describes the data, the cases and the output files.
"""

import contextlib
import itertools
import os
import pathlib
import signal
import subprocess
import sys
import tempfile
import time

import joblib
from absl import flags

from benchmarks.accelerator_results import RESULT_FILE, ResultWriter, format_summary
from dae_jax.cli.console import run_binary
from dae_jax.errors import DaeError, lookup_option

_GRAPH_FLAGS = (
    "--xla_gpu_enable_command_buffer=+WHILE,+CONDITIONAL --xla_gpu_graph_min_graph_size=1"
)
XLA_FLAGS_BY_VARIANT = {
    "graph": _GRAPH_FLAGS,
    "concurrent": f"{_GRAPH_FLAGS} --xla_gpu_command_buffer_scheduling_mode=CONCURRENT",
    "autotune": "--xla_gpu_autotune_level=4",
    "triton": "--xla_gpu_autotune_level=4 --xla_gpu_enable_triton_gemm=true",
}
# The cases are timed in this order, so the last ones are omitted if the time limit is reached.
DEFAULT_CASES = (
    "sweep-mnist", "reference-epoch", "sweep-digits", "sweep-mixture", "epoch-batch-1024",
    "epoch-20000-columns", "probe", "encode", "denoiser-throughput", "reference-epoch@graph",
    "reference-epoch@concurrent", "reference-epoch@triton", "sweep-digits@graph",
    "denoiser-throughput@autotune", "denoiser", "ladder", "imputer", "denoiser-psnr",
    "sweep-mnist@triton", "denoiser@graph", "tests",
)  # fmt: skip
_TEST_PATHS = "tests/training", "tests/model/test_products.py", "tests/tasks/restoration"
_TEST_PATTERN = (
    "(every_stage or resumes_exactly or test_loop or convolution or tiled) and not lower"
)

_CASES = flags.DEFINE_list("cases", None, "The cases to run, each as NAME or NAME@VARIANT.")
_VARIANTS = flags.DEFINE_multi_string("variant", [], "An additional variant, as NAME:XLA_FLAGS.")
_OUTPUT = flags.DEFINE_string("output", "runs/accelerator", "A directory without earlier results.")
_DATA_DIRECTORY = flags.DEFINE_string(
    "data_dir", os.environ.get("DAE_DATA_DIR", "data"), "Directory of mnist/, images/ and tables/."
)
_SMALL = flags.DEFINE_bool("small", False, "Use small inputs and eager PyTorch, to run on a CPU.")
_TIME_LIMIT = flags.DEFINE_float("time_limit", 475, "The timeout of the whole run, in seconds.")
_WARM_UP_TIMEOUT = flags.DEFINE_float("warm_up_timeout", 140, "Seconds of parallel compilation.")
_CASE_TIMEOUT = flags.DEFINE_float("case_timeout", 75, "Seconds to time and profile one case.")


class Worker:
    """The process group of `case`, with `xla_flags`, and with its caches and log in `directory`."""

    def __init__(self, case: str, xla_flags: str, directory: pathlib.Path) -> None:
        directory.mkdir()
        self.writer = ResultWriter(pathlib.Path(_OUTPUT.value).resolve(), case)
        self._ready_path, self._log_path = directory / "ready", directory / "log"
        self._is_test = case.partition("@")[0] == "tests"
        data_directory = pathlib.Path(_DATA_DIRECTORY.value).resolve()
        arguments = [
            "benchmarks.accelerator_worker", f"--case={case}", f"--small={_SMALL.value}",
            f"--output={self.writer.directory}", f"--ready_file={self._ready_path}",
            f"--images={data_directory}/images", f"--tables={data_directory}/tables",
        ]  # fmt: skip
        if self._is_test:
            selection = ["-k", _TEST_PATTERN, "-m", "slow or not slow", "-n3", *_TEST_PATHS]
            small_selection = ["-k", "batch_order", "tests/training/test_loop.py"]
            arguments = [
                "pytest",
                "-q",
                "--tb=short",
                "-o",
                f"cache_dir={directory}/cache",
            ]
            arguments += small_selection if _SMALL.value else selection
        environment = os.environ | {
            "DAE_DATA_DIR": str(data_directory),
            "XLA_FLAGS": f"{os.environ.get('XLA_FLAGS', '')} {xla_flags}".strip(),
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
            # With shared caches, a suspended process could hold a lock that another one needs.
            "DAE_CACHE_DIR": str(directory / "dae"),
            "TFDS_DATA_DIR": str(directory / "tfds"),
            "TORCHINDUCTOR_CACHE_DIR": str(directory / "inductor"),
            # By default, each process would start one compiler subprocess per core.
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
            "PYTHONUNBUFFERED": "1",
        }
        with self._log_path.open("wb") as log_file:
            self._process = subprocess.Popen(
                [sys.executable, "-m", *arguments], stdin=subprocess.PIPE, stdout=log_file,
                stderr=subprocess.STDOUT, cwd=pathlib.Path(__file__).parents[1], env=environment,
                start_new_session=True,
            )  # fmt: skip

    def is_idle(self) -> bool:
        """Returns whether the process has finished its warm-up or has exited."""
        return self._ready_path.exists() or self._process.poll() is not None

    def send_signal(self, signal_number: int) -> None:
        """Sends `signal_number` to the process group, unless the process has exited."""
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal_number)

    def run_to_completion(self, timeout: float) -> None:
        """Lets the process run for at most `timeout` seconds, then records its status and log."""
        start_time = time.monotonic()
        try:
            self.send_signal(signal.SIGCONT)
            self._process.communicate(b"\n", timeout=max(0.01, timeout))
            status = f"exit code {self._process.returncode}" if self._process.returncode else "ok"
        except subprocess.TimeoutExpired:
            self.send_signal(signal.SIGKILL)
            status = "timeout" if timeout > 0 else "omitted: --time_limit was reached"
        log = self._log_path.read_text("utf-8", "replace").strip()
        self.writer.append_text("log.txt", f"===== {self.writer.case}\n{log[-100_000:]}")
        if self._is_test or status.startswith("exit"):
            status += ": " + log.rpartition("\n")[2][-150:]
        report = f"{status} ({time.monotonic() - start_time:.0f} s)"
        print(f"{self.writer.case}: {report}", flush=True)
        if status != "ok":
            self.writer.append_row("status", status=report)


def run_workers(workers: list[Worker], deadline: float) -> None:
    """Waits for the warm-up of `workers`, then runs each alone until the monotonic `deadline`."""
    start_time = time.monotonic()
    warm_up_deadline = min(deadline, start_time + _WARM_UP_TIMEOUT.value)
    while time.monotonic() < warm_up_deadline and not all(map(Worker.is_idle, workers)):
        time.sleep(0.2)
    # A process that is still compiling would disturb the timings, so it is suspended and runs last.
    busy_workers = [worker for worker in workers if not worker.is_idle()]
    for worker in busy_workers:
        worker.send_signal(signal.SIGSTOP)
    busy_cases = [worker.writer.case for worker in busy_workers]
    print(f"Warm-up: {time.monotonic() - start_time:.0f} s; unfinished: {busy_cases}", flush=True)
    for worker in sorted(workers, key=busy_workers.__contains__):
        worker.run_to_completion(min(_CASE_TIMEOUT.value, deadline - time.monotonic()))


def main() -> None:
    deadline, output_directory = time.monotonic() + _TIME_LIMIT.value, pathlib.Path(_OUTPUT.value)
    variants = {"": ""} | XLA_FLAGS_BY_VARIANT
    variants |= {text.partition(":")[0]: text.partition(":")[2] for text in _VARIANTS.value}
    default_cases = [case for case in DEFAULT_CASES if not (_SMALL.value and "@" in case)]
    flags_by_case = {
        case: lookup_option("variant", case.partition("@")[2], variants)
        for case in _CASES.value or default_cases
    }
    base_cases: dict[str, None] = {name.partition("@")[0]: None for name in DEFAULT_CASES}
    for case in flags_by_case:
        lookup_option("case", case.partition("@")[0], base_cases)
    if (output_directory / RESULT_FILE).exists():
        raise DaeError(
            f"--output={output_directory} already has {RESULT_FILE}: use a new directory."
        )
    output_directory.mkdir(parents=True, exist_ok=True)
    (output_directory / RESULT_FILE).touch()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    # A warm-up mostly uses one core, and part of it waits for the device.
    group_size = joblib.cpu_count() * 3 // 2
    for cases in itertools.batched(flags_by_case, group_size):  # noqa: B911
        with contextlib.ExitStack() as stack:
            directory = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            workers = []
            for case in cases:
                workers.append(Worker(case, flags_by_case[case], pathlib.Path(directory, case)))
                stack.callback(workers[-1].send_signal, signal.SIGKILL)
            run_workers(workers, deadline)
    summary = format_summary(output_directory)
    (output_directory / "summary.md").write_text(summary, "utf-8")
    print(summary)


if __name__ == "__main__":
    run_binary(main)
