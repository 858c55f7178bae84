"""Scales and transforms inputs, encodes labels, splits data, and detects distribution shifts."""
