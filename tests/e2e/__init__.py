"""These tests do what a user does: in JupyterLab, in notebooks, and by the manual."""
