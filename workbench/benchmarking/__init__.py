"""Measure a model under load, on random prompts or on recorded calls."""
