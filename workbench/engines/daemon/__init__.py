"""A daemon supervises a model that was launched with `keep`, so that it outlives the kernel."""
