"""Atomic writes, and the readers and writers of arrays, tables and images."""
