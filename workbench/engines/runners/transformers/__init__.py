"""The transformers runner uses the library's own model code, with our attention and sampling."""
