"""Runs the pipeline: prepares the data, builds the specs, trains, evaluates and finalises."""

import contextlib
from collections.abc import Sequence
from typing import Any

import jax

from dae_jax.backend.compilation import clear_compilation_cache
from dae_jax.config import Config
from dae_jax.io.files import PathLike
from dae_jax.jobs.grid import SweepValues, format_settings
from dae_jax.jobs.job import Job, create_model
from dae_jax.jobs.plan import Plan
from dae_jax.reporting.result import Result, ResultCollector
from dae_jax.tasks.base import Request
from dae_jax.tasks.outliers.task import OutlierTask
from dae_jax.trained_model import Model
from dae_jax.training.run_directory import CheckpointStore
from dae_jax.training.specs import Member
from dae_jax.training.sweep import Metrics, MetricsCallback, ProgressCallback

# Each group leaves about 30 MB of traces and executables in memory. Clearing them after every group
# would repeat the tracing of the programs that groups share.
_GROUPS_PER_CACHE = 3


def train(
    data: Any,
    config: Config | None = None,
    *,
    targets: Any = None,
    sweep: SweepValues | None = None,
    init: Model | None = None,
    workdir: PathLike | None = None,
    progress: ProgressCallback | None = None,
    on_metrics: MetricsCallback | None = None,
    keep_models: bool = False,
    members: Sequence[Member] | None = None,
) -> Result:
    """Trains one autoencoder, or a sweep of them.

    Args:
        data: A `Dataset`, or unlabelled rows: an array, a sparse matrix or a table. To denoise,
            also a list of images or signals, or the path of a directory of images.
        config: The training configuration. Unset settings come from the preset for the task and the
            data.
        targets: For noisy images or signals, a cleaner or a second acquisition of each.
        sweep: The values of each setting to sweep, such as `{"hidden": [64, [256, 128]]}`. Every
            combination runs once for each seed. A dict in place of a list names its values.
        init: A model to train further. It supplies the initial weights, the preprocessing, and the
            defaults of the settings.
        workdir: A directory for checkpoints, and for the model, tables and figures that `dae train`
            writes. Repeating a call with the same directory resumes the sweep, and a call with more
            seeds or values trains only the new runs.
        progress: Called with the name of the current stage and the finished fraction of all steps.
        on_metrics: Called with a `Metrics` for each `Member` of the sweep, whenever a point is
            added to that member's learning curves.
        keep_models: Whether to keep every run's model, and not only the best.
        members: The runs to train, in place of the grid of all combinations of the seeds and the
            values of `lam`, `noise` and `learning_rate` in `config`.

    Returns:
        Every run's results, and the best model.

    Raises:
        DaeError: If the data or an option is invalid; `DivergedError` if every run fails.

    Examples:
        >>> import numpy as np
        >>> x = np.random.default_rng(0).random((100, 4, 4))
        >>> train(x, Config(hidden=8, epochs=2)).model.encode(x).shape
        (100, 8)
    """
    plan = Plan(data, config or Config(), targets, sweep, members or (), keep_models, init)
    if not workdir:
        return run_plan(plan, None, progress, on_metrics)[0]
    # Imported lazily, because only a work directory needs Matplotlib.
    from dae_jax.reporting.artifacts import write_artifacts

    plan.assign_directories(workdir)
    with lock_work_directory(plan) as checkpoints:
        result, best_job = run_plan(plan, checkpoints, progress, on_metrics)
        if jax.process_index() == 0:
            write_artifacts(plan, best_job, result)
    return result


def fit_detector(data: Any, config: Config | None = None) -> Model:
    """Fits an outlier detector to `data`. It trains no network, and so takes seconds.

    Args:
        data: Unlabelled rows, which may contain the outliers.
        config: The user's configuration. Only the seed and the options for reading and scaling
            columns apply.

    Returns:
        A model that supports the methods `score`, `p_values`, `explain` and `score_map`.

    Raises:
        DaeError: If the data is invalid, or an option applies only to networks.

    Examples:
        >>> import numpy as np
        >>> x = np.random.default_rng(0).normal(size=(200, 1)) * [1, 2, 3]
        >>> x[7, 1] += 9
        >>> fit_detector(x).explain(x).query("outlier").reason.to_dict()
        {7: 'column_2'}
    """
    return create_model(OutlierTask(Request(data, config or Config())), {}, {})


def lock_work_directory(plan: Plan) -> contextlib.AbstractContextManager[CheckpointStore]:
    """Returns a context manager that locks `plan.workdir`, and yields its checkpoint store."""
    return plan.get_job(plan.directories.index(plan.workdir)).lock_directory(plan.workdir)


def run_plan(
    plan: Plan,
    root_checkpoints: CheckpointStore | None = None,
    progress: ProgressCallback | None = None,
    on_metrics: MetricsCallback | None = None,
) -> tuple[Result, Job[Any]]:
    """Trains the groups of `plan` in turn.

    Args:
        plan: The groups to train.
        root_checkpoints: The result of `lock_work_directory`, if `plan` has directories.
        progress: The callback that `train` documents.
        on_metrics: The callback that `train` documents.

    Returns:
        The result of the sweep, and the job of its best run.
    """
    collector = ResultCollector()

    def run_group(index: int) -> None:
        job, labels, counts = plan.get_job(index), plan.groups[index].labels, plan.run_counts
        prefix = f"{format_settings(labels, labels)}: " * (len(counts) > 1)

        def report_progress(activity: str, fraction: float) -> None:
            if progress:
                finished_count = sum(counts[:index]) + fraction * counts[index]
                progress(prefix + activity, finished_count / sum(counts))

        def report_metrics(metrics: Metrics) -> None:
            if on_metrics:
                on_metrics(metrics._replace(settings=labels | metrics.settings))

        lock: Any = contextlib.nullcontext(root_checkpoints)
        if root_checkpoints and plan.directories[index] != plan.workdir:
            lock = job.lock_directory(plan.directories[index])
        with lock as checkpoints:
            state = job.train_runs(checkpoints, report_progress, report_metrics)
        collector.add_job(job, state, labels)

    for index in range(len(plan.groups)):
        if index and index % _GROUPS_PER_CACHE == 0:
            clear_compilation_cache()
        run_group(index)
    return collector.build_result()
