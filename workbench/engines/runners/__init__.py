"""This package has one runner for each model library."""
