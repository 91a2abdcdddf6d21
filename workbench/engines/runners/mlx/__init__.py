"""These modules run the models of mlx-lm."""
