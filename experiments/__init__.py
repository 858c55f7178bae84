"""Scripts that reproduce the figures and tables of the papers cited in docs/method.md."""
