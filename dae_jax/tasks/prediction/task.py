"""Defines the supervised training task, which fine-tunes a stack or trains a ladder."""

from dae_jax.config import as_tuple
from dae_jax.preprocessing.splits import EncodedSplit, PreparedData
from dae_jax.presets.components import is_ladder
from dae_jax.presets.settings import SWEPT_SETTINGS
from dae_jax.tasks.representation.task import RepresentationTask
from dae_jax.training.batches import BatchSource, Sources

_MIN_VALIDATION_LABEL_COUNT = 100


class PredictionTask(RepresentationTask):
    """Trains a classifier or a regressor."""

    def prepare_data(self) -> PreparedData:
        """Returns the preprocessed training, validation and test splits.

        For a ladder network, the labelled validation rows are moved to the training split if there
        are fewer than `_MIN_VALIDATION_LABEL_COUNT`. They are not moved if the user set
        `valid_size`, `keep_best`, `calibrate` or `select_on`, or requested a sweep.
        """
        inputs, config = super().prepare_data(), self.request.config
        validation_rows = inputs.get_labelled_split("valid")
        if not is_ladder(self.architecture) or not validation_rows or config.valid_size is not None:
            return inputs
        value_counts = [
            config.seeds,
            *(len(as_tuple(getattr(config, name))) for name in SWEPT_SETTINGS),
        ]
        is_sweep = (len(self.request.members) or max(value_counts)) > 1
        is_sweep |= bool(self.request.sweep_context and self.request.sweep_context.has_other_groups)
        needs_validation = is_sweep or config.keep_best or config.calibrate or config.select_on
        if needs_validation or len(validation_rows.rows) >= _MIN_VALIDATION_LABEL_COUNT:
            return inputs
        return inputs.hold_out_unlabelled_only()

    def get_sources(self) -> tuple[Sources, Sources | None]:
        """Returns the batch sources for pretraining, and those for fine-tuning or None.

        The pretraining sources have labels only for a ladder network, which is not fine-tuned.
        """
        spec, (unlabelled_sources, _) = self.resolved.spec, super().get_sources()
        if spec.joint:
            return self._get_labelled_sources(with_unlabelled=True), None
        if spec.finetuning:
            return unlabelled_sources, self._get_labelled_sources(spec.finetuning.self_training)
        return unlabelled_sources, None

    def _get_labelled_sources(self, with_unlabelled: bool) -> Sources:
        def make_source(split: EncodedSplit) -> BatchSource:
            return BatchSource(split.rows, split.labels, split.labelled_mask, split.weights)

        train_split, valid_split = (
            self.data.build_finetune_split(with_unlabelled),
            self.data.get_labelled_split("valid"),
        )
        return Sources(make_source(train_split), make_source(valid_split) if valid_split else None)
