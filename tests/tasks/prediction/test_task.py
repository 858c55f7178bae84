import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.metrics import log_loss

from dae_jax import DaeError, load_model
from dae_jax.cli.main import main
from dae_jax.estimators import DenoisingClassifier, DenoisingRegressor
from dae_jax.preprocessing.labels import ClassLabelEncoder, NumericLabelEncoder, fit_label_encoder
from dae_jax.tasks.prediction.temperature import fit_inverse_temperature

RNG = np.random.default_rng(0)
X = RNG.normal(size=(1000, 3))


@pytest.mark.parametrize(
    ("y", "encoder_type"),
    [
        (RNG.poisson(np.exp(2 + X[:, 0])), NumericLabelEncoder),
        (X[:, 0], NumericLabelEncoder),
        (np.array([f"${1e4 * abs(value):,.2f}" for value in X[:, 0]], object), NumericLabelEncoder),
        (
            np.array([f"{value:.2f}".replace(".", ",") for value in X[:, 0]], object),
            NumericLabelEncoder,
        ),
        (RNG.integers(26, size=1000), ClassLabelEncoder),
        (RNG.poisson(1, 1000), ClassLabelEncoder),
        (np.array([f"c{count}" for count in RNG.poisson(30, 1000)]), ClassLabelEncoder),
    ],
)
def test_label_type_is_inferred_from_values(y, encoder_type):
    label_encoder = fit_label_encoder(y, None)
    assert type(label_encoder) is encoder_type
    if encoder_type is NumericLabelEncoder:
        assert (
            label_encoder.encode_labels(y).mean(),
            label_encoder.encode_labels(y).std(),
        ) == pytest.approx((0, 1), abs=1e-4)


@pytest.mark.slow
@pytest.mark.optimized
def test_cli_regresses_count_labels(tmp_path, capsys):
    expected_counts = np.exp(2 + 0.7 * X[:, 0])
    table = (
        pd.DataFrame(X)
        .add_prefix("x")
        .assign(visits=np.random.default_rng(0).poisson(expected_counts))
    )
    table.to_csv(tmp_path / "t.csv", index=False)
    data_flag, run_directory = f"--data={tmp_path}/t.csv", tmp_path / "run"
    assert main(["train", data_flag, "--label=visits", f"--workdir={run_directory}"]) == 0
    stdout = capsys.readouterr().out
    assert (
        "labels are numbers (for classes, --label_kind=classes)" in stdout
        and "valid RMSE" in stdout
    )
    assert "Errors are of a kernel head" in stdout
    assert (run_directory / "accuracy.png").exists()
    assert (run_directory / "distributions.png").exists()
    assert (
        main(["predict", data_flag, f"--model={run_directory}", f"--output={tmp_path}/p.csv"]) == 0
    )
    predicted_counts = pd.read_csv(tmp_path / "p.csv").label
    assert (
        predicted_counts.min() >= 0
        and (predicted_counts - expected_counts).std() < 0.2 * expected_counts.std()
    )
    with pytest.raises(DaeError, match="labels are numbers"):
        load_model(run_directory).predict_proba(table)


@pytest.mark.optimized
def test_few_noisy_labels_give_calibrated_probabilities():
    true_probabilities = expit(1.5 * X[:, 0])
    y = (np.random.default_rng(1).random(1000) < true_probabilities).astype(float)
    probabilities = (
        DenoisingClassifier().fit(X, np.where(np.arange(1000) < 150, y, np.nan)).predict_proba(X)
    )
    assert log_loss(y[150:], probabilities[150:]) < 1.1 * log_loss(
        y[150:], true_probabilities[150:]
    )


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({}, marks=[pytest.mark.slow, pytest.mark.optimized]),
        {"architecture": "dense", "hidden": 16, "epochs": 2, "finetune_epochs": 40},
    ],
)
def test_sample_weights_shift_prediction_to_weighted_mean(settings):
    y = 10.0 * (np.arange(1000) % 2)
    regressor = DenoisingRegressor(**settings).fit(X, y, sample_weight=np.where(y > 0, 4.5, 0.5))
    assert regressor.predict(X).mean() == pytest.approx(9, abs=0.4)


def test_temperature_scaling_corrects_overconfidence_and_shrinks_on_few_rows():
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=(20_000, 3))
    y = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    assert fit_inverse_temperature(3 * logits, y) == pytest.approx(1 / 3, rel=0.03)
    assert fit_inverse_temperature(logits[:5], logits[:5].argmax(1)) < 1.5


def test_row_counter_is_excluded_when_labels_are_sorted():
    table = pd.DataFrame({"n": np.arange(100), "x": X[:100, 0]})
    classifier = DenoisingClassifier(architecture="dense", hidden=4, epochs=0, finetune_epochs=1)
    classifier.fit(table, table.n < 50, sample_weight=1 + table.n % 2)
    assert classifier.model_.preprocessor.columns[0].exclusion_reason == "identifier"
