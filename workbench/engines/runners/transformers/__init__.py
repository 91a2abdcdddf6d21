"""The runner for transformers: the library's own model code, with our attention and sampling."""
