"""Entry point of `python -m dae_jax`."""

import sys

from dae_jax.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
