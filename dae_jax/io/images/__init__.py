"""Readers and writers of image formats. Each format's module defines `read_image(path)`.

`read_image` returns an `ImageFile`, whose writer copies the source file and replaces only its
encoded pixels, so metadata is preserved even if no library parses it. `dae_jax.io.image_files`
imports these modules lazily.
"""
