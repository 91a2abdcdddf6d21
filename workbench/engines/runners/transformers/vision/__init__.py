"""Images and videos, through the library's processors and encoders. No model has code of its own here."""
