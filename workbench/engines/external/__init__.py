"""Whole servers as Engines: ones that we start, and ones that already run."""
