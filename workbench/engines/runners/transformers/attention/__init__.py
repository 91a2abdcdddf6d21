"""Paged attention runs inside the library's models, on one packed row of sequences."""
