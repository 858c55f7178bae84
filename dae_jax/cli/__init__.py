"""The `dae` command line, and the utilities that the scripts in experiments/ share with it."""
