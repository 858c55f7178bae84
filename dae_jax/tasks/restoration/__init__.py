"""Denoising of images and signals of any size."""
