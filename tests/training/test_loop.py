import dataclasses

import jax.numpy as jnp
import numpy as np
import optax
import pytest

from dae_jax.backend.hardware import DeviceLayout
from dae_jax.io.rows import Rows
from dae_jax.model import ClassificationHead, Loss
from dae_jax.training import batches
from dae_jax.training.batches import BatchOrder, BatchSource, Sources
from dae_jax.training.loop import EarlyStopping, Stage, train_stage


def build_accumulator(learning_rate):
    """Returns an optimiser that adds the gradients to the parameters; ignores `learning_rate`."""
    return optax.identity()


@dataclasses.dataclass(frozen=True)
class VisitCounter:
    """A stage loss whose gradient counts how often each of `row_count` rows occurs in a batch.

    Its `error` metric after each epoch is the scripted value `errors[epoch]`.
    """

    row_count: int
    errors: tuple = (0.0,)

    def init(self, hyper, key):
        return {"visits": jnp.zeros(self.row_count)}

    def loss(self, params, hyper, key, batch):
        return Loss(params["visits"][batch["x"][:, 0].astype(int)])

    def measure(self, params, hyper, key, batch):
        error = jnp.array(self.errors)[params["visits"].sum().round().astype(int)]
        return {"loss": jnp.zeros(len(batch["x"])), "error": jnp.full(len(batch["x"]), error)}


def run_stage(stage_loss, epochs, batch_size, **options):
    source = BatchSource(
        Rows(np.arange(stage_loss.row_count)[:, None], np.arange(stage_loss.row_count))
    )
    hyper = {"seed": np.array([0], np.int32), "learning_rate": np.ones(1, np.float32)}
    stage = Stage("test", 0, stage_loss, build_accumulator, epochs, batch_size, **options)
    return train_stage(stage, hyper, Sources(source, source), DeviceLayout.create(1, False))


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize(("row_count", "batch_size"), [(10, 4), (12, 4), (3, 8), (7, 1)])
def test_train_stage_weights_each_row_once_per_epoch(
    row_count, batch_size, is_streamed, monkeypatch
):
    monkeypatch.setattr(batches, "get_max_resident_bytes", lambda: 0 if is_streamed else 2**30)
    visit_counts = run_stage(VisitCounter(row_count), 60, batch_size).params["visits"]
    np.testing.assert_allclose(visit_counts, 60 / min(row_count, batch_size), rtol=1e-5)


def test_batch_order_depends_on_seed_and_epoch_but_not_start_step():
    order, seeds = BatchOrder(12, 4, 0), np.array([0, 1, 0])
    index = order.get_batch_indices(seeds, 0, 6, 6)
    assert (index[0] == index[2]).all() and (index[0] != index[1]).any()
    assert (index[0, :3] != index[0, 3:]).any()
    np.testing.assert_array_equal(order.get_batch_indices(seeds, 2, 6, 4), index[:, 2:])


@pytest.mark.parametrize(
    ("errors", "patience", "best_epoch", "point_count"),
    [
        ((90, 40, 10, 30, 50, 60), None, 2, 6),
        ((90, 40, 10, 11, 12, 60), None, 4, 6),  # The last error within 3 of the minimum.
        ((2, 9, 9, 8, 8, 8), None, 5, 6),  # The untrained network is never selected.
        ((90, 10, 40, 40, 5, 5), 2, 1, 4),
    ],
)
def test_early_stopping_selects_best_epoch(errors, patience, best_epoch, point_count):
    result = run_stage(
        VisitCounter(100, errors),
        5,
        100,
        early_stopping=EarlyStopping(
            "error", ClassificationHead(2).compute_error_margin, patience or 0
        ),
    )
    assert result.params["visits"].sum() == pytest.approx(best_epoch, abs=1e-3)
    assert result.curves["valid_error"].tolist() == [list(errors[:point_count])]
