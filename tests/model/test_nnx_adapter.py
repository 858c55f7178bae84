"""Tests Flax NNX modules as `encoder` and `decoder`."""

import jax
import numpy as np
import pytest
from flax import nnx

from dae_jax import Config, DaeError, load_model, save_model, train
from dae_jax.jobs.job import Job
from dae_jax.model import FeatureSpec, Layer, OwnModules
from dae_jax.model.architectures import make_training_context


def build_encoder(rngs):
    return nnx.Sequential(
        nnx.Linear(64, 8, rngs=rngs),
        nnx.BatchNorm(8, use_bias=False, use_scale=False, rngs=rngs),
        nnx.Dropout(0.1, rngs=rngs),
    )


class Decoder(nnx.Module):
    def __init__(self, rngs):
        self.linear = nnx.Linear(8, 64, rngs=rngs)

    def __call__(self, code):
        return self.linear(code)


def test_nnx_modules_train_load_and_resume(digits, tmp_path, train_with_interrupt):
    x = digits.train.x[:512]
    config = Config(encoder=build_encoder, decoder=Decoder, activation="linear", epochs=8, seeds=2)
    result = train(x, config)
    curve = result.curves[0]["layer 1"]["valid_loss"]
    assert curve[-1] < 0.9 * curve[0]
    params = result.model.params["layers"][0]
    weights, statistics = params["encoder"]["custom"], params["encoder_state"]["batch_stats"]
    mean, variance = (statistics["custom"][f"layers.1.{name}"] for name in ("mean", "var"))
    units = x.reshape(-1, 64) / 16 @ weights["layers.0.kernel"] + weights["layers.0.bias"]
    assert mean.all()
    expected_code = (units - mean) / np.sqrt(variance + 1e-5)
    np.testing.assert_allclose(result.model.encode(x), expected_code, atol=1e-4)

    save_model(result.model, tmp_path / "model")
    with pytest.raises(DaeError, match="own encoder, Sequential"):
        load_model(tmp_path)
    model = load_model(tmp_path, encoders={0: build_encoder}, decoders={0: Decoder})
    np.testing.assert_array_equal(model.encode(x), result.model.encode(x))
    assert train_with_interrupt(x, config).rows == result.rows


def test_each_key_draws_its_own_weights_and_dropout_mask():
    features, x = FeatureSpec(64), np.linspace(0, 1, 6400, dtype=np.float32).reshape(100, 64)
    layer = Layer(features, OwnModules.infer_shapes(build_encoder, None, features))

    def initialize_and_encode(key):
        params = layer.init(key)
        code = layer.encode(params, x, make_training_context(key))
        return params["encoder"]["custom"]["layers.0.kernel"], code.logits == 0

    keys = np.array([[0, 0], [0, 1]], np.uint32)
    kernels, masks = jax.device_get(jax.jit(jax.vmap(initialize_and_encode))(keys))
    assert (kernels[0] != kernels[1]).all() and (masks[0] != masks[1]).any()
    assert 0.07 < masks.mean() < 0.13


def test_instance_keeps_its_weights_and_is_rejected_for_several_seeds(digits):
    module = nnx.Linear(64, 8, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    layer = Layer(FeatureSpec(64), OwnModules.infer_shapes(module, None, FeatureSpec(64)))
    kernel = jax.jit(lambda: layer.init(jax.random.key(1))["encoder"]["custom"]["kernel"])()
    np.testing.assert_array_equal(kernel, 1)
    with pytest.raises(DaeError, match="pass encoder=lambda rngs: Linear"):
        Job(digits, Config(encoder=module, seeds=2))


def test_convolution_receives_images_with_channel_axis():
    architecture = OwnModules.infer_shapes(
        lambda rngs: nnx.Sequential(nnx.Conv(1, 2, (3, 3), 2, rngs=rngs), nnx.relu),
        None,
        FeatureSpec(64, shape=(8, 8)),
    )
    assert (architecture.input_shape, architecture.code_shape) == ((8, 8, 1), (4, 4, 2))


@pytest.mark.parametrize("encoder", [5, nnx.Linear, lambda rngs: None, lambda x: x])
def test_other_objects_are_rejected(encoder):
    with pytest.raises(DaeError, match="must be a Linen module, an NNX module"):
        OwnModules.infer_shapes(encoder, None, FeatureSpec(64))
