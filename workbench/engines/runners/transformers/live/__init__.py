"""These modules serve a model object of the notebook, on its own weights."""
