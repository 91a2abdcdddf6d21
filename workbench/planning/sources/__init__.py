"""Where a model's files are: a folder, or a hub and its cache."""
