"""Resolves a `Config` into a complete specification, from the task and the data."""
