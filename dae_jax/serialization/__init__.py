"""Saves and loads models, identifies resumable runs, and migrates older file formats."""
