"""Between text and tokens, for any runner."""
