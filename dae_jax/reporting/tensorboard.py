"""Learning curves as TensorBoard event files, with one directory per run."""

import pathlib
import time

from dae_jax.errors import require_package
from dae_jax.jobs.grid import format_directory_name
from dae_jax.training.sweep import Metrics, MetricsCallback


def make_tensorboard_callback(
    log_directory: pathlib.Path, setting_names: list[str]
) -> MetricsCallback:
    """Creates a callback that appends metrics to TensorBoard event files.

    Args:
        log_directory: The parent of the runs' directories.
        setting_names: The settings whose values form the name of a run's directory.

    Returns:
        The metrics callback.

    Raises:
        DaeError: If the `tensorboard` package is not installed.
    """
    with require_package("tensorboard", "--tensorboard"):
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

    # A killed process can leave a truncated record, so a resumed run writes to a new file.
    filename = f"events.out.tfevents.{time.time_ns()}"

    def write_event(metrics: Metrics) -> None:
        run_name = format_directory_name(metrics.settings, setting_names)
        event = Event(wall_time=time.time(), step=metrics.epoch)
        for name, value in metrics.values.items():
            tag = f"{metrics.stage.replace(' ', '_')}/{name}"
            event.summary.value.add(tag=tag, simple_value=value)
        (log_directory / run_name).mkdir(parents=True, exist_ok=True)
        # TensorBoard's standard writers would keep a thread and a file open for every run.
        with (log_directory / run_name / filename).open("ab") as file:
            RecordWriter(file).write(event.SerializeToString())

    return write_event
