"""Outlier scores, p-values and attributions."""
