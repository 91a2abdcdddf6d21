"""These modules convert between text and tokens, for any runner."""
