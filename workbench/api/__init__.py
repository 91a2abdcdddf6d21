"""The Python API. Magics, panels and the endpoint all go through it."""
