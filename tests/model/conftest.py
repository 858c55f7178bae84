import pytest

from dae_jax import train
from dae_jax.training import run_directory


@pytest.fixture
def train_with_interrupt(tmp_path, monkeypatch):
    """Returns a function that interrupts `train(data, config)` once, and then resumes it."""

    def raise_interrupt(stage, fraction):
        if fraction > 0.3:
            raise KeyboardInterrupt

    def train_and_resume(data, config):
        monkeypatch.setattr(run_directory, "CHECKPOINT_SECONDS", 0)
        with pytest.raises(KeyboardInterrupt):
            train(data, config, workdir=tmp_path / "run", progress=raise_interrupt)
        return train(data, config, workdir=tmp_path / "run")

    return train_and_resume
