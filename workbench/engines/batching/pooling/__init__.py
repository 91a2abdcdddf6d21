"""The batching engine for models that read a text in one pass, and give a vector or a score."""
