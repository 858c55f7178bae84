"""Pretrains and fine-tunes SdA-3, a stacked denoising autoencoder of three 1000-unit layers.

    python -m experiments.stack --data=basic-generated

It takes about 90 seconds on two cores, and reaches a test error of 2.5%. The flags are those of
`dae train`.
"""

from absl import flags

from dae_jax.cli import options, train
from dae_jax.cli.console import run_binary

options.define_training_flags(flags.FLAGS)
FLAG_DEFAULTS = {
    "data": "basic-generated",
    "hidden": "1000,1000,1000",
    "batch_size": 100,
    "epochs": 40,
    "finetune_epochs": 40,
}
for name, value in FLAG_DEFAULTS.items():
    flags.FLAGS.set_default(name, value)


def main() -> None:
    flag_values = flags.FLAGS
    # Other methods, and runs without pretraining, take no corruption.
    if flag_values.method in (None, "denoising") and flag_values.epochs:
        flag_values.set_default("corruption", "mask_exact")
    # The paper fine-tunes on clean inputs. Without fine-tuning, `finetune_noise` is an error.
    if flag_values.finetune_epochs:
        flag_values.set_default("finetune_noise", "0")
    train.run_train_command(flag_values)


if __name__ == "__main__":
    run_binary(main)
