"""The tuned settings for each benchmark dataset. docs/benchmark.md describes the tuning."""

from typing import Any

from dae_jax.config import as_tuple

_DIGITS_PRESET = {
    "components": 50, "hidden": (512, 512, 512), "batch_size": 256, "epochs": 15,
    "finetune_epochs": 100,
}  # fmt: skip
# The strokes are the brightest pixels, so a high exponent suppresses the background.
_BACKGROUND_PRESET = {"power": 16} | _DIGITS_PRESET

BEST_PRESETS: dict[str, dict[str, Any]] = {
    "basic": _DIGITS_PRESET,
    "rot": _DIGITS_PRESET | {
        "hidden": (512, 512, 512, 512), "epochs": 40, "finetune_epochs": 300,
        "learning_rate": 0.001, "finetune_learning_rate": 0.002, "finetune_noise": 0.55,
        "dropout": 0.1,
    },
    "bg-rand": _BACKGROUND_PRESET | {"power": 6},
    "bg-img": _BACKGROUND_PRESET,
    "rot-bg-img": _BACKGROUND_PRESET,
    "rect": {"method": "ladder", "width": 256, "hidden": 128, "noise": 0.7, "epochs": 1500},
    "rect-img": {
        "hidden": (1024, 1024, 1024), "corruption": "mask_exact", "noise": 0.4,
        "learning_rate": 0.02, "epochs": 40, "finetune_epochs": 40,
        "finetune_learning_rate": 0.0015, "finetune_noise": 0,
    },
    "convex": {"method": "ladder", "components": 150, "noise": 0.3, "epochs": 60},
}  # fmt: skip
# The ladder network's settings for MNIST, keyed by whether all training rows are labelled.
LONG_LADDER_PRESETS: dict[bool, dict[str, Any]] = {
    False: {"method": "ladder", "components": 80, "noise": 0.5, "epochs": 110},
    True: {"method": "ladder", "noise": 0.45, "epochs": 100},
}
# The presets were tuned with seed 0, so evaluation excludes it.
EVALUATION_SEEDS: dict[str, Any] = {"seed": 1, "seeds": 3}


def format_flags(preset: dict[str, Any]) -> str:
    """Returns `preset` as command-line flags.

    >>> format_flags({"hidden": (8, 4), "noise": 0.5})
    '--hidden=8,4 --noise=0.5'
    """
    return " ".join(
        f"--{name}={','.join(map(str, as_tuple(value)))}" for name, value in preset.items()
    )
