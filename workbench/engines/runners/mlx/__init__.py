"""Models of mlx-lm."""
