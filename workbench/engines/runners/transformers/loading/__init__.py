"""These modules load a checkpoint into a transformers model, and check it."""
