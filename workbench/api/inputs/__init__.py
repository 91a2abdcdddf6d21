"""These modules check what callers give, and turn it into requests."""
