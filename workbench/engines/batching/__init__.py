"""Continuous batching over any runner. It knows token counts, and no tensors."""
