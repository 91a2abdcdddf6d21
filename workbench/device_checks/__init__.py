"""These are the checks of `workbench.check`. They run in a process of their own, on random models."""
