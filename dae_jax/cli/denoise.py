"""Implements `dae denoise` for images and signals, with a stored or a newly trained model."""

import dataclasses
import functools
from typing import Any

import pandas as pd
from absl import flags

from dae_jax.cli import common, denoise_images, options
from dae_jax.cli.console import open_progress_bar
from dae_jax.datasets.loading import is_table, load_dataset, load_signals, open_table, select_inputs
from dae_jax.errors import DaeError, DivergedError
from dae_jax.io import outputs
from dae_jax.io.dataset import concatenate_rows
from dae_jax.io.files import parse_local_path
from dae_jax.signals import collection
from dae_jax.tasks.restoration.inference import denoise_stack
from dae_jax.trained_model import Model


def run_denoise_command(flag_values: flags.FlagValues, model: Model | None) -> None:
    """Denoises the images or signals in --data, and writes them to --output.

    Args:
        flag_values: The parsed flags of `dae denoise`.
        model: A restoration model, or None to train one on --data.

    Raises:
        DaeError: If a flag or the data is invalid, or training fails.
    """
    if flag_values.missing is not None or not flag_values.check_inputs:
        raise DaeError("--missing and --nocheck_inputs have no effect on images or signals.")
    if collection.is_image_source(flag_values.data):
        input_path, output_path = map(parse_local_path, (flag_values.data, flag_values.output))
        output_paths = denoise_images.plan_outputs(input_path, output_path, flag_values.overwrite)
        denoise_images.report_skipped_files(input_path)
        model = model or _train_denoiser(flag_values)
        denoise_images.denoise_files(functools.partial(denoise_stack, model), output_paths)
        print(f"Wrote {outputs.format_count(len(output_paths), 'image')} to {flag_values.output}")
        return
    output_path = common.validate_output_path(flag_values.output, flag_values.data)
    inputs, table, suffix = _load_inputs(flag_values), None, output_path.suffix.lower()
    if isinstance(inputs, pd.DataFrame):
        table = open_table(flag_values.data, flag_values.header)
        if suffix == ".npy":
            # Reject non-numeric columns before training starts.
            outputs.convert_to_array(collection.parse_numeric_columns(inputs))
    elif inputs.ndim > 2 and suffix != ".npy":
        shape = inputs.shape
        raise DaeError(f"A table cannot store an array of shape {shape}: use a .npy --output.")
    model = model or _train_denoiser(flag_values)
    denoised_data = model.denoise(inputs, flag_values.layout)
    if table and suffix in (".npy", ".parquet"):
        denoised_data = collection.parse_numeric_columns(denoised_data)
    elif not table and suffix != ".npy":
        denoised_data = common.make_numbered_frame(denoised_data, "column_", 1)
    common.write_output(output_path, iter([denoised_data]), table)
    print(f"Wrote {len(denoised_data):,} rows to {output_path}")


def _load_inputs(flag_values: flags.FlagValues) -> Any:
    """Returns the table or array that `flag_values.data` names.

    If the source is neither a table nor a .npy file, it is loaded as a dataset, and the result is
    the inputs of the splits that --split selects.

    Raises:
        DaeError: If --split is unknown, or selects a test split that the dataset does not have.
    """
    if is_table(flag_values.data) or flag_values.data.lower().endswith(".npy"):
        return load_signals(flag_values.data, flag_values.header, flag_values.data_dir)
    dataset = load_dataset(flag_values.data, data_dir=flag_values.data_dir)
    return concatenate_rows(select_inputs(dataset, flag_values.split, flag_values.data))


def _train_denoiser(flag_values: flags.FlagValues) -> Model:
    """Returns a self-supervised denoiser trained on the noisy inputs in `flag_values.data`."""
    # Imported lazily, so that applying a stored model does not import the training code.
    from dae_jax.jobs.plan import Plan
    from dae_jax.pipeline import run_plan
    from dae_jax.reporting import restoration_report

    config = dataclasses.replace(options.build_config(flag_values), noisy=True)
    data = load_signals(flag_values.data, flag_values.header, flag_values.data_dir)
    try:
        plan = Plan(data, config)
        job = plan.get_job(0)
        print(restoration_report.format_job(job), flush=True)
        with open_progress_bar() as progress:
            result, _ = run_plan(plan, progress=progress)
    except DivergedError as error:
        # The original message recommends --learning_rate, which this command does not define.
        failure_reason = job.task.explain_failure()
        raise DaeError(f"{flag_values.data}: Training diverged. {failure_reason}") from error
    except DaeError as error:
        input_path = parse_local_path(flag_values.data)
        raise DaeError(denoise_images.format_error(error, input_path)) from error
    print(restoration_report.format_result(job, result))
    return result.model
