"""Unsupervised feature learning, and the evaluation of codes."""
