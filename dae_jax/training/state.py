"""The state of a sweep as a checkpoint stores it, independent of the number of devices."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from dae_jax.model.architectures import Params

ResultRow = dict[str, Any]
# A run's learning curves: stage name, then metric name, then one value per evaluation.
Curves = dict[str, dict[str, list[float]]]

# The stored key of each field of `StageResult` and `LoopSnapshot`, in field order.
_STAGE_KEYS = ("name", "params", "curves", "diverged")
_LOOP_KEYS = ("step", "state", "curves", "best")


class StageResult(NamedTuple):
    """The result of a completed stage, as host arrays whose first axis indexes the members.

    Attributes:
        name: The stage name, such as "layer 1".
        params: The selected parameters.
        curves: The [members, evaluations] values of each metric, by name.
        diverged: A mask of the members whose training diverged.
    """

    name: str
    params: Params
    curves: dict[str, np.ndarray]
    diverged: np.ndarray


class LoopSnapshot(NamedTuple):
    """The state from which `train_stage` resumes an interrupted stage.

    Attributes:
        step: The number of completed steps.
        leaves: The flattened arrays of the parameters and the optimiser state.
        curves: The [members, evaluations] values of each metric so far, by name.
        best_params: The parameters that early stopping has selected so far.
    """

    step: int
    leaves: list[np.ndarray]
    curves: dict[str, np.ndarray]
    best_params: Params


class RunResult(NamedTuple):
    """A completed run: its index in the results, its result row and its learning curves."""

    run_index: int
    row: ResultRow
    curves: Curves


@dataclasses.dataclass
class ChunkState:
    """The progress of the chunk of members that is being trained.

    Attributes:
        member_indices: The chunk's indices into `RunSpec.members`.
        padded_size: The member count, including the repeats that pad the chunk.
        stage_index: The current stage, counting the layers and then the fine-tuning settings.
        pretrained: The result of each completed layer.
        snapshot: The progress within the current stage, if it was interrupted.
    """

    member_indices: list[int]
    padded_size: int
    stage_index: int = 0
    pretrained: list[StageResult] = dataclasses.field(default_factory=list)
    snapshot: LoopSnapshot | None = None


@dataclasses.dataclass
class SweepState:
    """The progress of a sweep.

    Attributes:
        runs: The completed runs.
        retained_params: The parameters of the best run, or of every run, by run index.
        step_count: The number of completed steps, summed over members.
        chunk: The chunk that is being trained, if any.
    """

    runs: list[RunResult] = dataclasses.field(default_factory=list)
    retained_params: dict[int, Params] = dataclasses.field(default_factory=dict)
    step_count: int = 0
    chunk: ChunkState | None = None

    def find_best_run(self, get_rank: Callable[[ResultRow], Any]) -> int:
        """Returns the index of the run with retained parameters whose row has the lowest rank."""
        rows = {run.run_index: run.row for run in self.runs}
        return min(self.retained_params, key=lambda index: (get_rank(rows[index]), index))

    def to_tree(self) -> dict[str, Any]:
        """Returns the state as a tree that a checkpoint can store.

        Result rows and curves are lists of (key, value) pairs, because storage sorts dict keys.
        """
        chunk = self.chunk
        stored_chunk = chunk and {
            "members": chunk.member_indices,
            "size": chunk.padded_size,
            "stage": chunk.stage_index,
            "pretrained": [
                dict(zip(_STAGE_KEYS, result, strict=True)) for result in chunk.pretrained
            ],
            "loop": chunk.snapshot and dict(zip(_LOOP_KEYS, chunk.snapshot, strict=True)),
        }
        runs = [
            {
                "order": run.run_index,
                "row": list(run.row.items()),
                "curves": list(run.curves.items()),
            }
            for run in self.runs
        ]
        params = {str(index): run_params for index, run_params in self.retained_params.items()}
        return {"runs": runs, "kept": params, "steps": self.step_count, "cursor": stored_chunk}

    @classmethod
    def from_tree(cls, tree: dict[str, Any]) -> Self:
        """Returns the state whose `to_tree()` is `tree`."""
        runs = [
            RunResult(run["order"], dict(run["row"]), dict(run["curves"])) for run in tree["runs"]
        ]
        params = {int(index): run_params for index, run_params in tree["kept"].items()}
        if chunk := tree["cursor"]:
            results = [
                StageResult(*(result[key] for key in _STAGE_KEYS)) for result in chunk["pretrained"]
            ]
            snapshot = chunk["loop"] and LoopSnapshot(*(chunk["loop"][key] for key in _LOOP_KEYS))
            chunk = ChunkState(chunk["members"], chunk["size"], chunk["stage"], results, snapshot)
        return cls(runs, params, tree["steps"], chunk)
