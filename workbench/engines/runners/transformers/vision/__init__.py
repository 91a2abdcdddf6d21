"""These modules handle images and videos with the library's processors and encoders.

No model has code of its own here.
"""
