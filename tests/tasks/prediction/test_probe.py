import numpy as np
import pytest
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression

from dae_jax.model.products import Products
from dae_jax.tasks.prediction.probe import fit_probe


@pytest.mark.parametrize(
    ("has_validation", "uses_bfloat16"), [(True, True), (True, False), (False, False)]
)
def test_fit_probe_matches_scikit_learn(digits, has_validation, uses_bfloat16):
    x, test_x = (split.x.reshape(len(split), -1) / 16 for split in (digits.train, digits.test))
    # Without centring, bfloat16 would keep two significant bits of features at this offset.
    y, offset = digits.train.y, 50
    valid = (x[1200:] + offset, y[1200:]) if has_validation else None
    head, inverse_penalty = fit_probe(
        x[:1200] + offset, y[:1200], 10, valid, products=Products(uses_bfloat16)
    )
    reference_model = LogisticRegression(C=inverse_penalty, tol=1e-8, max_iter=5000).fit(
        x[:1200], y[:1200]
    )
    probabilities = softmax((test_x + offset) @ head["kernel"] + head["bias"], axis=1)
    assert np.abs(probabilities - reference_model.predict_proba(test_x)).mean() < 1e-3
    assert np.mean(probabilities.argmax(1) != reference_model.predict(test_x)) < 0.005


def test_fit_probe_selects_strong_penalty_for_noise_features():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(600, 200))
    y = (x[:, 0] + 2 * rng.normal(size=600) > 0).astype(int)
    assert fit_probe(x[:200], y[:200], 2, (x[200:], y[200:])).c < 0.1


def test_fit_probe_predicts_prior_for_constant_features():
    y = np.array([0, 1, 1, 1] * 12)
    head, _ = fit_probe(np.ones((48, 3)), y, 2)
    np.testing.assert_allclose(
        softmax(np.ones(3) @ head["kernel"] + head["bias"]), [0.25, 0.75], atol=0.02
    )
