"""Contains one package for each task that the pipeline runs."""
