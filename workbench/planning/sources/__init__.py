"""These modules find a model's files, in a folder or on a hub and in its cache."""
