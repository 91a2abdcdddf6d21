"""Record the calls to the endpoint, keep them in a file, read them back and replay them."""
