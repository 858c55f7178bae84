"""Implements `dae train`, which trains a sweep and writes its model, results and figures."""

import pathlib
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from typing import Any

import jax
from absl import flags

from dae_jax.cli import denoise_images, options, process
from dae_jax.cli.console import open_progress_bar
from dae_jax.config import Config
from dae_jax.datasets.loading import is_image_source, load_dataset, load_signals
from dae_jax.errors import DaeError
from dae_jax.io.files import parse_local_path
from dae_jax.jobs.grid import expand_sweep, format_settings
from dae_jax.jobs.job import select_task
from dae_jax.jobs.plan import Plan
from dae_jax.pipeline import lock_work_directory, run_plan
from dae_jax.reporting import restoration_report, row_report
from dae_jax.reporting.artifacts import write_artifacts
from dae_jax.reporting.tensorboard import make_tensorboard_callback
from dae_jax.serialization.migrations import build_resume_context
from dae_jax.serialization.model_directory import load_model
from dae_jax.tasks.restoration.task import RestorationTask
from dae_jax.trained_model import Model
from dae_jax.training.run_directory import read_stored_config

_LABEL_FLAGS = ("label", "label_file", "test_label_file", "unlabelled_data")


def run_train_command(flag_values: flags.FlagValues) -> None:
    """Trains or resumes the job that `flag_values` specifies, and writes its run directory."""
    config = options.build_config(flag_values)
    coordinator, process_count = flag_values.coordinator, flag_values.processes
    process.initialize_distributed(coordinator, process_count, flag_values.process_id)
    sweep, init = options.parse_sweep(flag_values.sweep or []), _load_initial_model(flag_values)
    first_config = expand_sweep(config, sweep)[0].config
    task_type = select_task(flag_values.data, first_config, flag_values.targets)
    is_restoration = task_type is RestorationTask or (init is not None and init.is_restoration)
    read_data = _read_signals if is_restoration else _read_rows
    report_module: Any = restoration_report if is_restoration else row_report
    dataset_name, data, targets = read_data(flag_values, config)
    plan = Plan(data, config, targets, sweep, keep_models=flag_values.keep_models, init=init)
    # The default directory depends only on the jobs' identities, so that the same command resumes.
    workdir = parse_local_path(
        flag_values.workdir or f"runs/{dataset_name.replace('/', '-')}-{plan.compute_checksum()}"
    )
    plan.assign_directories(workdir)
    on_metrics = None
    if flag_values.tensorboard or (flag_values.tensorboard is None and find_spec("tensorboard")):
        swept_names = [*plan.groups[0].labels, *plan.get_job(0).spec.list_swept_settings()]
        setting_names = ["seed", *(swept_names or ["lam"])]
        on_metrics = make_tensorboard_callback(workdir / "tensorboard", setting_names)
    with lock_work_directory(plan) as checkpoints, ThreadPoolExecutor(1) as executor:
        if jax.process_index() > 0:
            run_plan(plan, checkpoints)
            return
        print(report_module.format_job(plan.get_job(0)) + _format_groups(plan), flush=True)
        with open_progress_bar() as progress:
            result, job = run_plan(plan, checkpoints, progress, on_metrics)
        # Plotting and saving use only one core, so the summary is computed concurrently.
        summary_future = executor.submit(report_module.format_result, job, result)
        file_names = write_artifacts(plan, job, result) + ["tensorboard/"] * bool(on_metrics)
        print(summary_future.result())
    print(f"\nModel: {workdir / 'model'}\nAlso in {workdir}: {', '.join(file_names)}")


def _load_initial_model(flag_values: flags.FlagValues) -> Model | None:
    if not flag_values.init:
        if not flag_values.check_inputs:
            raise DaeError("--nocheck_inputs has no effect without --init: remove it.")
        return None
    model = load_model(flag_values.init)
    return model if flag_values.check_inputs else model.unchecked()


def _format_groups(plan: Plan) -> str:
    """Returns a line that counts the groups and runs of `plan`, if it has several groups."""
    if len(plan.groups) == 1:
        return ""
    labels = plan.groups[0].labels
    return (
        f"\nThese have {format_settings(labels, labels)}, the first of {len(plan.groups)} groups: "
        f"{sum(plan.run_counts):,} runs in all"
    )


def _read_rows(flag_values: flags.FlagValues, config: Config) -> tuple[str, Any, None]:
    """Loads the dataset of fixed-width rows that `flag_values.data` names.

    Args:
        flag_values: The parsed flags of `dae train`.
        config: The training configuration, which supplies the missing-value tokens.

    Returns:
        The dataset name, the dataset, and None, because this task has no denoising targets.
    """
    stream = flag_values.stream
    if stream is None and flag_values.workdir:
        stream = build_resume_context(
            read_stored_config(parse_local_path(flag_values.workdir))
        ).stream
    dataset = load_dataset(
        flag_values.data,
        flag_values.test_data,
        **{name: flag_values[name].value for name in (*_LABEL_FLAGS, "header", "data_dir")},
        stream=stream,
        missing=config.missing,
    )
    return dataset.name, dataset, None


def _read_signals(flag_values: flags.FlagValues, config: Config) -> tuple[str, Any, Any]:
    """Loads the images or signals that --data and --targets name.

    Args:
        flag_values: The parsed flags of `dae train`.
        config: Unused; it makes the signature match that of `_read_rows`.

    Returns:
        The file stem of --data, the inputs, and the targets, which are None if --targets is unset.

    Raises:
        DaeError: If a flag that applies only to fixed-width rows, such as --label, is set.
    """
    for name in (*_LABEL_FLAGS, "test_data", "stream"):
        if flag_values[name].value:
            raise DaeError(f"{name} has no effect on denoising images or signals: remove it.")
    header, data_dir = flag_values.header, flag_values.data_dir
    data = load_signals(flag_values.data, header, data_dir)
    targets = load_signals(flag_values.targets, header, data_dir) if flag_values.targets else None
    for source in filter(is_image_source, (flag_values.data, flag_values.targets)):
        denoise_images.report_skipped_files(parse_local_path(source))
    return pathlib.Path(flag_values.data).stem or "data", data, targets
