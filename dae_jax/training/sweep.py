"""Resumable training and evaluation of every member (pretraining run) of a `RunSpec`."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from dae_jax.io.rows import pad_rows
from dae_jax.model.architectures import Params
from dae_jax.training import chunks, stages
from dae_jax.training.batches import Sources
from dae_jax.training.loop import train_stage
from dae_jax.training.run_directory import CheckpointStore
from dae_jax.training.specs import RunSpec
from dae_jax.training.state import (
    ChunkState,
    LoopSnapshot,
    ResultRow,
    RunResult,
    StageResult,
    SweepState,
)


class Metrics(NamedTuple):
    """A point on one member's learning curves.

    Attributes:
        settings: The member's `seed`, `lam`, `noise` and `learning_rate`, any other swept
            settings, and during fine-tuning also the fine-tuning settings.
        stage: The stage name, such as "layer 1" or "fine-tuning".
        epoch: The epoch within the stage; 0 is before any training.
        values: `train_loss`, `valid_loss`, and the objective's or the head's other metrics.
    """

    settings: dict[str, Any]
    stage: str
    epoch: int
    values: dict[str, float]


# Receives the name of the current activity, and the completed fraction of the sweep's steps.
ProgressCallback = Callable[[str, float], None]
MetricsCallback = Callable[[Metrics], None]


class RunEvaluator(Protocol):
    """The evaluation and ranking of a sweep's completed runs."""

    def evaluate_run(self, settings: ResultRow, params: Params) -> tuple[ResultRow, Params]:
        """Returns the result row and the parameters of the run with `settings` and `params`.

        The row holds `status` and the metrics. The returned parameters are retained if the run is
        selected.
        """

    def get_rank(self, row: ResultRow) -> Any:
        """Returns the sort key of a result `row`; lower is better."""


@dataclasses.dataclass
class Sweep:
    """The training of every member of a spec, one chunk of members at a time.

    Attributes:
        spec: The stages and members.
        pretraining_sources: The data of the pretraining stages.
        finetuning_sources: The data of the fine-tuning stages, if there are any.
        evaluator: Evaluates and ranks the completed runs.
        keep_models: Whether to retain every run's parameters, not only the best run's.
        state: The state to resume from. `run` replaces it with a copy, which it then advances.
        checkpoints: The store to which the state is saved periodically, or None.
        progress: Called after each block of steps and before each stage or evaluation.
        on_metrics: Called with each point of each member's learning curves.
    """

    spec: RunSpec
    pretraining_sources: Sources
    finetuning_sources: Sources | None
    evaluator: RunEvaluator
    keep_models: bool = False
    state: SweepState = dataclasses.field(default_factory=SweepState)
    checkpoints: CheckpointStore | None = None
    progress: ProgressCallback | None = None
    on_metrics: MetricsCallback | None = None

    def run(self) -> SweepState:
        """Trains the remaining runs and returns the final state; the initial state is unchanged."""
        # The round trip copies the containers and shares the arrays.
        state = self.state = SweepState.from_tree(self.state.to_tree())
        self._completed_runs = {run.run_index for run in state.runs}
        while len(state.runs) < self.spec.run_count:
            run_counts = collections.Counter(
                index // self.spec.runs_per_member for index in self._completed_runs
            )
            completed_indices = {
                index for index, count in run_counts.items() if count == self.spec.runs_per_member
            }
            state.chunk = state.chunk or ChunkState(
                *chunks.select_next_chunk(
                    self.spec, completed_indices, len(self.pretraining_sources.train)
                )
            )
            self._train_chunk(state.chunk)
            state.chunk = None
            if self.checkpoints:
                is_last = len(state.runs) == self.spec.run_count
                (self.checkpoints.save if is_last else self.checkpoints.save_if_due)(state.to_tree)
        return state

    def _is_completed(self, member_indices: Iterable[int], finetune_index: int) -> bool:
        """Returns whether each of `member_indices` has completed its run `finetune_index`."""
        indices = {index * self.spec.runs_per_member + finetune_index for index in member_indices}
        return indices <= self._completed_runs

    def _train_chunk(self, chunk: ChunkState) -> None:
        spec, layer_count = self.spec, len(self.spec.layers)
        indices = pad_rows(np.array(chunk.member_indices), chunk.padded_size)
        members = [
            network for index in indices for network in spec.expand_ensemble(spec.members[index])
        ]
        while chunk.stage_index < layer_count + len(spec.finetune_settings):
            params = [result.params for result in chunk.pretrained]
            if chunk.stage_index < layer_count:
                setup = stages.build_pretraining_stage(
                    spec, members, params, self.pretraining_sources
                )
                result = self._run_stage(chunk, setup)
                layer_params = stages.update_running_averages(setup, result.params)
                layer_params = stages.update_code_statistics(setup, layer_params)
                chunk.pretrained.append(result._replace(params=layer_params))
            elif not self._is_completed(chunk.member_indices, chunk.stage_index - layer_count):
                assert self.finetuning_sources is not None
                index = chunk.stage_index - layer_count
                setup = stages.build_finetuning_stage(
                    spec, members, params, index, self.finetuning_sources
                )
                self._evaluate_chunk(chunk, index, self._run_stage(chunk, setup, index))
            chunk.stage_index += 1
        if not spec.finetuning:
            self._evaluate_chunk(chunk, 0, None)

    def _run_stage(
        self, chunk: ChunkState, setup: stages.StageSetup, finetune_index: int | None = None
    ) -> StageResult:
        (stage, hyper, sources), spec = setup, self.spec
        snapshot, chunk.snapshot = chunk.snapshot, None

        def finish_block(step_count: int, take_snapshot: Callable[[], LoopSnapshot]) -> None:
            def build_checkpoint() -> dict[str, Any]:
                current_chunk = dataclasses.replace(chunk, snapshot=take_snapshot())
                return dataclasses.replace(self.state, chunk=current_chunk).to_tree()

            self.state.step_count += step_count * len(chunk.member_indices)
            if self.checkpoints:
                state_bytes = chunk.padded_size * chunks.estimate_state_bytes(spec)
                self.checkpoints.save_if_due(build_checkpoint, state_bytes)
            self._report_progress(stage.name)

        def report_point(point: dict[str, np.ndarray]) -> None:
            for chunk_position, member_index in enumerate(chunk.member_indices):
                values = {
                    name: float(array[chunk_position * spec.ensemble_size])
                    for name, array in point.items()
                }
                settings = spec.members[member_index]._asdict()
                if finetune_index is not None:
                    settings = spec.get_run_settings(member_index, finetune_index)
                # The epoch is NaN for a member that has stopped early.
                if self.on_metrics and not math.isnan(epoch := values.pop("epoch")):
                    self.on_metrics(Metrics(settings, stage.name, int(epoch), values))

        self._report_progress(stage.name)
        layout = chunks.select_layout(spec, chunk.padded_size, stage.batch_size)
        return train_stage(stage, hyper, sources, layout, snapshot, finish_block, report_point)

    def _evaluate_chunk(
        self, chunk: ChunkState, finetune_index: int, finetune_result: StageResult | None
    ) -> None:
        """Evaluates one run of each member of `chunk`, and appends the results to `state.runs`.

        `finetune_index` selects the fine-tuning settings, and `finetune_result` is the result of
        that stage, or None without fine-tuning. A run's parameters are retained if the run has the
        best rank, or if `keep_models` is true.
        """
        spec, state, results = self.spec, self.state, list(chunk.pretrained)
        params: Params = {"layers": [dict(result.params) for result in results]}
        if spec.joint:
            params["head"] = params["layers"][0].pop("head")
        if finetune_result:
            results.append(finetune_result)
            params |= {
                "tuned": finetune_result.params["layers"],
                "head": finetune_result.params["head"],
            }
        # Maps the array offset of each member's first network to the member's index in the spec.
        member_by_offset = {
            position * spec.ensemble_size: index
            for position, index in enumerate(chunk.member_indices)
            if not self._is_completed([index], finetune_index)
        }

        def evaluate_member(offset: int) -> list[Any]:
            if any(
                result.diverged[offset : offset + spec.ensemble_size].any() for result in results
            ):
                return [[["status", "diverged"]], {}]
            first_params, *other_params = (
                _copy_member(params, offset + i) for i in range(spec.ensemble_size)
            )
            metrics, run_params = self.evaluator.evaluate_run(
                spec.get_run_settings(member_by_offset[offset], finetune_index),
                first_params | ({"others": other_params} if other_params else {}),
            )
            # Pairs preserve the key order, which sending a dict between processes does not.
            return [list(map(list, metrics.items())), run_params]

        self._report_progress("evaluating")
        layout = chunks.select_layout(spec, chunk.padded_size, batch_size=0)
        network_count = chunk.padded_size * spec.ensemble_size
        outputs = layout.map_on_owning_device(
            evaluate_member, list(member_by_offset), network_count
        )
        for offset, (metrics, run_params) in zip(member_by_offset, outputs, strict=True):
            index = member_by_offset[offset] * spec.runs_per_member + finetune_index
            row = spec.get_run_settings(member_by_offset[offset], finetune_index) | dict(metrics)
            state.retained_params |= {index: run_params} if row["status"] == "ok" else {}
            curves = {
                result.name: {
                    name: values[offset].tolist() for name, values in result.curves.items()
                }
                for result in results
            }
            state.runs.append(RunResult(index, row, curves))
            self._completed_runs.add(index)
            if not self.keep_models and len(state.retained_params) > 1:
                best_index = state.find_best_run(self.evaluator.get_rank)
                state.retained_params = {best_index: state.retained_params[best_index]}

    def _report_progress(self, activity: str) -> None:
        if self.progress:
            self.progress(activity, min(1.0, self.state.step_count / self._total_steps))

    @functools.cached_property
    def _total_steps(self) -> int:
        spec = self.spec
        epochs = sum(layer.epochs for layer in spec.layers)
        member_steps = math.ceil(len(self.pretraining_sources.train) / spec.batch_size) * epochs
        if spec.finetuning and self.finetuning_sources:
            epochs = len(spec.finetune_settings) * spec.finetuning.epochs
            member_steps += math.ceil(len(self.finetuning_sources.train) / spec.batch_size) * epochs
        return max(1, member_steps * len(spec.members))


def _copy_member(tree: Any, index: int) -> Any:
    """Returns a tree with a copy of `array[index]` for each array of `tree`.

    A view would keep the arrays of all members in memory.
    """
    return jax.tree.map(lambda array: array[index].copy(), tree)
