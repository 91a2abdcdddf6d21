"""These modules batch models that read a text in one pass, and return a vector or a score."""
