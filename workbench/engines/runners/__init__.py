"""One runner for each model library."""
