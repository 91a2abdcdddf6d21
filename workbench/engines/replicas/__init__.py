"""Several engines as one, here or on a Ray cluster."""
