"""This package does continuous batching over any runner. It handles token counts, and no tensors."""
