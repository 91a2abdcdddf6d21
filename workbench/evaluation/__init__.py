"""Score prompts, models and settings on a table, against gold labels or a reference model."""
