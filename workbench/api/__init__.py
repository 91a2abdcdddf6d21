"""This package is the Python API. The magics, the panels and the endpoint all go through it."""
