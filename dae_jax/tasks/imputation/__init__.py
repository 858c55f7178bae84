"""Imputation of missing values, and correction of erroneous values."""
