"""Loads datasets by name or path, and downloads or generates the built-in datasets."""
