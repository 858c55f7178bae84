"""Two-dimensional toy distributions for the figures of "Revisiting Denoising Auto-Encoders"."""
