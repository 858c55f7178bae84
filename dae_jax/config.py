"""The settings of a run, from which the flags and the estimators' parameters are generated.

This module imports only the standard library, so that `dae --help` starts quickly.
"""

import dataclasses
import inspect
import math
import numbers
import os
import pathlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from dae_jax.errors import DaeError

OneOrMoreFloats = float | Sequence[float] | None
NameOrFunction = str | Callable[..., Any] | None

AUTO = "auto"
_COLUMN_FORMATS = ("ignore", "categorical", "decimal", "dayfirst")
COLUMN_SETTINGS = (*_COLUMN_FORMATS, "force_impute")
DETECTOR_SETTINGS = (*_COLUMN_FORMATS, "missing", "scaling", "seed")

# A constraint is a predicate on a value and its description for error messages.
_Constraint = tuple[Callable[[float], bool], str]
_COUNT: _Constraint = (lambda value: 1 <= value < 2**31, "at least 1")
_NATURAL: _Constraint = (lambda value: 0 <= value < 2**31, "from 0 to 2147483647")
_POSITIVE: _Constraint = (lambda value: 0 < value < math.inf, "above 0 and finite")
_NON_NEGATIVE: _Constraint = (lambda value: 0 <= value < math.inf, "at least 0 and finite")
_FRACTION: _Constraint = (lambda value: 0 <= value < 1, "at least 0 and below 1")
_PROBABILITY: _Constraint = (lambda value: 0 <= value <= 1, "from 0 to 1")
_LAMBDA: _Constraint = (lambda value: value > 0, "above 0 (inf disables the term)")


def _make_field(
    value_type: type | None,
    help_text: str,
    constraint: _Constraint | None = None,
    default: Any = None,
    is_list: bool = False,
    can_sweep: bool = False,
) -> Any:
    """Returns a `Config` field with these metadata; a `value_type` of None gives no CLI flag."""
    metadata: dict[str, Any] = {"kind": value_type, "help": help_text, "constraint": constraint}
    metadata |= {"many": is_list or can_sweep, "sweeps": can_sweep}
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """The settings of a run. A setting that is None gets a default for the task and the data.

    Examples:
        >>> Config(lam=[float("inf"), 100], hidden=64).lam
        (inf, 100.0)
    """

    task: str | None = _make_field(str, "impute, predict or denoise: selects that task's defaults.")
    hidden: int | Sequence[int] | None = _make_field(
        int, "Code size of each layer; several values make a stack.", _COUNT, is_list=True
    )
    architecture: str | None = _make_field(
        str, "Layer type, such as dense, residual, tabular or conv."
    )
    width: int | None = _make_field(
        int, "Units in a residual stream or a ladder's first layer; a U-Net's channels.", _COUNT
    )
    depth: int | None = _make_field(
        int, "Blocks per half of a residual layer or per U-Net stage; a ladder's layers.", _COUNT
    )
    block_dropout: float | None = _make_field(float, "Dropout rate in residual blocks.", _FRACTION)
    layer_noise: float | None = _make_field(float, "Noise σ per ladder layer.", _NON_NEGATIVE)
    activation: str | None = _make_field(str, "Code activation: sigmoid, relu, linear or satlin.")
    tied: bool | None = _make_field(bool, "Decode with the encoder's weights, transposed.")
    batch_norm: bool | None = _make_field(bool, "Apply batch normalisation to the code.")
    encoder: Any = _make_field(None, "A Flax module that maps rows to the code's pre-activations.")
    decoder: Any = _make_field(None, "A Flax module that maps the code to per-feature outputs.")

    method: str | None = _make_field(str, "Training method: denoising, ladder, contractive or rbm.")
    corruption: NameOrFunction = _make_field(
        str, "Input corruption: mask, mask_exact, gaussian, salt_pepper, swap, hide or none."
    )
    noise: OneOrMoreFloats = _make_field(
        float, "Fraction of values corrupted (σ for gaussian).", _NON_NEGATIVE, can_sweep=True
    )
    sigma: OneOrMoreFloats = _make_field(
        float,
        "Denoising: noise standard deviation, in the data's units.",
        _POSITIVE,
        can_sweep=True,
    )
    noisy: bool | None = _make_field(bool, "Denoising: train on noisy data only.")
    layout: str | None = _make_field(str, "Denoising: layout (image, images, signal or signals).")
    blank: float | None = _make_field(
        float, "Fraction of values also masked as missing, to train imputation.", _FRACTION
    )
    clipped: float | None = _make_field(
        float, "Fraction of corrupted rows clipped to [0, 1], like saved images.", _PROBABILITY
    )
    emphasis: OneOrMoreFloats = _make_field(
        float, "α,β: loss weights of corrupted and uncorrupted values.", _NON_NEGATIVE, is_list=True
    )
    loss: Any = _make_field(str, "Reconstruction loss, such as cross_entropy or squared.")
    output: str | None = _make_field(None, "'sigmoid' if a custom loss treats outputs as logits.")
    lam: Any = _make_field(
        float,
        "λ of eq. (2); inf disables the term, and auto selects a value for the distance.",
        _LAMBDA,
        can_sweep=True,
    )
    distance: NameOrFunction = _make_field(
        str, "Distance between codes: kl, cross_entropy, squared or normalized."
    )
    stop_gradient: bool | None = _make_field(bool, "Detach the clean code in eq. (2).")
    visible: str | None = _make_field(str, "RBM visible units: bernoulli or truncated_exponential.")

    optimizer: Any = _make_field(str, "Optimiser: adam, adamw, sgd, momentum or muon.")
    learning_rate: OneOrMoreFloats = _make_field(
        float, "Peak learning rate of pretraining.", _POSITIVE, can_sweep=True
    )
    epochs: int | None = _make_field(int, "Pretraining epochs for each layer.", _NATURAL)
    keep_best: bool | None = _make_field(bool, "Keep the best pretraining epoch on validation.")
    ensemble: int | None = _make_field(int, "Number of networks that each run averages.", _COUNT)
    batch_size: int | None = _make_field(int, "Number of rows in each training step.", _COUNT)
    per_layer: Sequence[Mapping[str, Any]] = _make_field(None, "Per-layer overrides.", default=())

    label_kind: str | None = _make_field(str, "Label type: classes, or numbers for regression.")
    select_on: str | None = _make_field(str, "Label metric for model selection: loss or error.")
    calibrate: bool | None = _make_field(bool, "Fit a softmax temperature on validation rows.")
    finetune_epochs: int | None = _make_field(int, "Number of fine-tuning epochs.", _NATURAL, 0)
    finetune_learning_rate: OneOrMoreFloats = _make_field(
        float, "Peak learning rate of fine-tuning.", _POSITIVE, can_sweep=True
    )
    dropout: OneOrMoreFloats = _make_field(
        float, "Dropout rate in fine-tuning.", _FRACTION, can_sweep=True
    )
    weight_decay: OneOrMoreFloats = _make_field(
        float, "Decoupled weight decay in fine-tuning.", _NON_NEGATIVE, can_sweep=True
    )
    finetune_noise: OneOrMoreFloats = _make_field(
        float, "Input noise level in fine-tuning.", _NON_NEGATIVE, can_sweep=True
    )
    self_training: bool | None = _make_field(
        bool, "Train unlabelled rows on confident pseudo-labels from their clean inputs."
    )
    patience: int | None = _make_field(
        int, "Stop fine-tuning after this many epochs without validation improvement.", _COUNT
    )

    seeds: int = _make_field(int, "Number of consecutive seeds, starting at seed.", _COUNT, 1)
    seed: int = _make_field(int, "The first random seed.", _NATURAL, 0)
    valid_size: float | None = _make_field(
        float, "Number of validation rows, or their fraction if below 1.", _NON_NEGATIVE
    )
    eval_corruption: Any = _make_field(str, "Corruptions to evaluate under.", is_list=True)
    eval_noise: OneOrMoreFloats = _make_field(
        float, "Noise levels at which each corruption is evaluated.", _NON_NEGATIVE, is_list=True
    )
    ignore: Sequence[str] = _make_field(str, "Table columns to exclude.", default=(), is_list=True)
    categorical: Sequence[str] = _make_field(
        str, "Table columns that contain category codes.", default=(), is_list=True
    )
    force_impute: Sequence[str] | None = _make_field(
        str, "Columns to impute even if over 80% missing or identifiers; * is all.", is_list=True
    )
    missing: Sequence[str] | None = _make_field(
        str, "Missing-value tokens, such as -999; they replace defaults such as NA.", is_list=True
    )
    decimal: str | None = _make_field(str, "A table's decimal mark, if it is ambiguous: . or ,")
    dayfirst: bool | None = _make_field(bool, "Parse an ambiguous date such as 1/2 as 1 Feb.")
    scaling: str = _make_field(str, "Input scaling: auto, shared, columns or none.", default="auto")
    power: float | None = _make_field(
        float, "Exponent of the scaled inputs; above 1, it attenuates low intensities.", _POSITIVE
    )
    components: int | None = _make_field(int, "Number of principal components to train on.", _COUNT)
    precision: str = _make_field(str, "Matmul dtype: auto, float32 or bfloat16.", default="auto")

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if (value := getattr(self, field.name)) is None:
                continue
            if field.metadata["constraint"] or field.name == "eval_corruption":
                value = _validate_setting(field, value)
            elif field.name in ("missing", "force_impute"):
                value = convert_setting_values(field, as_tuple(value))
            if field.name in ("eval_corruption", "eval_noise") and len(value) == 1:
                # A run's identity contains a single value as a scalar, however it was specified.
                (value,) = value
            object.__setattr__(self, field.name, value)
        if self.emphasis is not None and len(as_tuple(self.emphasis)) != 2:
            raise DaeError(f"emphasis takes two weights α,β, such as 1,0.5, not {self.emphasis}.")
        if self.emphasis is not None and not any(as_tuple(self.emphasis)):
            raise DaeError("emphasis of 0,0 makes the loss zero: make α or β positive.")

    def to_dict(self) -> dict[str, Any]:
        """Returns the settings as strict JSON values; functions and modules appear by name."""
        return _encode_settings(vars(self))

    @classmethod
    def from_dict(cls, encoded_settings: Mapping[str, Any]) -> "Config":
        """Returns a `Config` from the output of `to_dict`; custom code reverts to the defaults."""
        return cls(**decode_settings(encoded_settings))

    def list_changed_settings(self) -> list[str]:
        """Returns the names of the non-default settings; method="denoising" counts as default."""
        defaults = vars(Config(method="denoising" if self.method == "denoising" else None))
        return [name for name, value in vars(self).items() if value != defaults[name]]

    def list_specified_settings(self) -> list[str]:
        """Returns the sorted names of the settings that are not None or are in `per_layer`."""
        names = [name for name, value in vars(self).items() if value is not None]
        return sorted({*names, *(name for layer in self.per_layer for name in layer)})


def get_cache_directory() -> pathlib.Path:
    """Returns the directory for derived files: `$DAE_CACHE_DIR`, or `~/.cache/dae_jax`."""
    return pathlib.Path(os.environ.get("DAE_CACHE_DIR") or "~/.cache/dae_jax").expanduser()


def document_settings(cls: type, names: Iterable[str], **extra_help: str) -> None:
    """Inserts an Args section for the settings `names` into the docstring of `cls`."""
    help_texts = {
        field.name: field.metadata["help"]
        + " A list of values is swept." * field.metadata["sweeps"]
        for field in dataclasses.fields(Config)
    } | extra_help
    arguments = "".join(f"    {name}: {help_texts[name]}\n" for name in names)
    summary, heading, example = inspect.cleandoc(cls.__doc__ or "").partition("Examples:")
    cls.__doc__ = f"{summary.rstrip()}\n\nArgs:\n{arguments}\n{heading}{example}"


def decode_settings(value: Any) -> Any:
    """Returns the settings that the JSON `value` encodes, omitting functions and modules."""
    if isinstance(value, list):
        return tuple(map(decode_settings, value))
    if isinstance(value, Mapping):
        return {name: decode_settings(x) for name, x in value.items() if not _is_custom(name, x)}
    return math.inf if value == "inf" else value


def _is_custom(name: str, value: Any) -> bool:
    items = as_tuple(value) if name == "eval_corruption" else (value,)
    return any(str(item).startswith("<") for item in items)


def _encode_settings(value: Any) -> Any:
    if isinstance(value, float) and math.isinf(value):
        return "inf"
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {key: _encode_settings(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return [_encode_settings(item) for item in value]
    return f"<{getattr(value, '__qualname__', type(value).__qualname__)}>"


def as_tuple(value: Any) -> tuple[Any, ...]:
    """Returns `value` as a tuple; None gives (), and a scalar or a string gives `(value,)`."""
    if value is None:
        return ()
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)


def convert_setting_values(field: dataclasses.Field[Any], values: Iterable[Any]) -> tuple[Any, ...]:
    """Returns `values` converted to the value type of `field`; lam="auto" is unchanged."""
    return tuple(x if _is_auto(field.name, x) else field.metadata["kind"](x) for x in values)


def _is_auto(name: str, value: Any) -> bool:
    return name == "lam" and isinstance(value, str) and value == AUTO


def _validate_setting(field: dataclasses.Field[Any], value: Any) -> Any:
    """Returns `value` cast to the type of `field`; raises `DaeError` if it fails its constraint."""
    value_type, is_list = field.metadata["kind"], field.metadata["many"]
    values = as_tuple(value) if is_list else (value,)
    if not values:
        raise DaeError(f"{field.name} is empty: specify at least one value.")
    if not field.metadata["constraint"]:
        return values
    is_valid, requirement = field.metadata["constraint"]
    for item in values:
        if _is_auto(field.name, item):
            continue
        if not isinstance(item, numbers.Integral if value_type is int else numbers.Real):
            type_name = "an integer" if value_type is int else "a number"
            raise DaeError(f"{field.name} must be {type_name}, not {item!r}.")
        if not is_valid(item):
            raise DaeError(f"{field.name} must be {requirement}, not {item}.")
    if field.metadata["sweeps"] and len(set(values)) < len(values):
        raise DaeError(f"{field.name} lists a value twice in {values}: remove the duplicate.")
    return convert_setting_values(field, values) if is_list else value_type(value)


document_settings(Config, [field.name for field in dataclasses.fields(Config)])
