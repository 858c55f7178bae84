"""Tests `register` and the flag --import."""

import dataclasses
import sys
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest

from dae_jax import Config, DaeError, load_model, register
from dae_jax.cli.main import main
from dae_jax.jobs.job import Job
from dae_jax.model import Denoising, Dense, FeatureSpec, Gaussian, Layer, registry
from dae_jax.serialization.components import serialize_layer

USER_MODULE = """
import dataclasses
import dae_jax
from dae_jax.model import Dense

@dae_jax.register("architecture", "untied")
@dataclasses.dataclass(frozen=True)
class Untied(Dense):
    def decoder(self, outputs):
        return Dense(self.hidden, tied=False).decoder(outputs)
"""


@pytest.fixture(autouse=True)
def restore_registries():
    snapshots = [mock.patch.dict(components) for components in registry.REGISTRIES.values()]
    for snapshot in snapshots:
        snapshot.start()
    yield
    for snapshot in snapshots:
        snapshot.stop()


def build_component(kind, variant):
    class Architecture(Dense):
        def decoder(self, outputs):
            return Dense(self.hidden, tied=variant == 2).decoder(outputs)

    class Likelihood(Gaussian):
        def mean(self, outputs):
            return variant * outputs[..., 0]

    class Objective(Denoising):
        def loss(self, params, hyper, key, x):
            return super().loss(params, hyper, key, x / variant)

    return {
        "architecture": Architecture,
        "loss": Likelihood,
        "method": Objective,
        "corruption": lambda key, x, level: x / variant,
        "distance": lambda noisy, clean: variant * jnp.abs(noisy.values - clean.values).sum(-1),
    }[kind]


def test_imported_component_trains_and_loads_only_while_registered(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "untied.py").write_text(USER_MODULE, encoding="utf-8")
    np.save("x.npy", np.random.default_rng(0).normal(size=(200, 2)))
    flags = ["--data=x.npy", "--architecture=untied", "--hidden=9", "--epochs=1", "--workdir=run"]
    assert main(["train", *flags, "--notensorboard", "--import=untied.py"]) == 0
    assert load_model("run").params["layers"][0]["decoder"]["kernel"].shape == (2, 9)
    del registry.ARCHITECTURES["untied"]
    arguments = ["encode", "--model=run", "--data=x.npy", "--output=code.npy"]
    assert main(arguments) == 1
    assert "register('architecture', 'untied'" in capsys.readouterr().err
    assert main([*arguments, "--import=untied"]) == 1
    assert "--import=path/to/untied.py" in capsys.readouterr().err
    monkeypatch.syspath_prepend(tmp_path)
    assert main([*arguments, "--import=untied"]) == 0 and sys.modules.pop("untied")


@pytest.mark.parametrize("kind", registry.REGISTRIES)
def test_changed_code_under_one_name_does_not_resume(digits, kind, tmp_path):
    def lock_run_directory(variant):
        register(kind, "custom", build_component(kind, variant))
        job = Job(digits, Config(**{kind: "custom"}, hidden=8, lam=1), workdir=tmp_path)
        with job.lock_directory(tmp_path):
            return job.spec.layers[0].objective

    first_objective = lock_run_directory(2)
    # Objectives are the keys of the in-memory cache of compiled code.
    assert lock_run_directory(2) != first_objective
    with pytest.raises(DaeError, match="code_fingerprint was"):
        lock_run_directory(3)
    with pytest.raises(DaeError, match=f"Unknown {kind} 'other': use one of .*, custom"):
        Job(digits, Config(**{kind: "other"}, lam=1))


def test_changed_distance_does_not_resume_a_denoiser(tmp_path):
    image = np.random.default_rng(0).random((48, 48))

    def lock_run_directory(variant):
        register("distance", "custom", build_component("distance", variant))
        config = Config(
            task="denoise", layout="image", sigma=0.1, lam=1, distance="custom", width=2
        )
        with Job(image, config, workdir=tmp_path).lock_directory(tmp_path):
            pass

    lock_run_directory(2)
    with pytest.raises(DaeError, match="code_fingerprint was"):
        lock_run_directory(3)


def test_registered_corruption_is_clipped_on_request(digits):
    register("corruption", "custom", build_component("corruption", 0.5))
    for clipped, expected in ((None, 0), (0.5, 0.5)):
        job = Job(digits, Config(corruption="custom", clipped=clipped))
        assert job.spec.layers[0].objective.clipped == expected


def test_replaced_architecture_is_still_stored_by_name():
    architecture = register("architecture", "custom", build_component("architecture", 2))(3)
    register("architecture", "custom", build_component("architecture", 3))
    stored_fields = serialize_layer(Layer(FeatureSpec(2), architecture))["architecture"]
    assert stored_fields == {"name": "custom", **dataclasses.asdict(architecture)}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("likelihood", "custom", Gaussian), "use one of architecture, loss"),
        (("loss", "squared", Gaussian), "built-in loss"),
        (("architecture", "own", Dense), "built-in architecture"),
        (("loss", "a,b", Gaussian), "letters, digits"),
        (("loss", "custom", Gaussian()), "subclass of Likelihood"),
        (("distance", "custom", 3), "must be a function"),
    ],
)
def test_invalid_registration_raises_dae_error(arguments, message):
    with pytest.raises(DaeError, match=message):
        register(*arguments)
