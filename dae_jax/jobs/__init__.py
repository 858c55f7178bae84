"""Plans and runs the jobs of a sweep: one job for each group of runs that share a compiled step."""
