"""Reads, tiles and normalises images and signals of any size, and estimates their noise."""
