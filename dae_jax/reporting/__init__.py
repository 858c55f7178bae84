"""Text summaries, result tables and figures."""
