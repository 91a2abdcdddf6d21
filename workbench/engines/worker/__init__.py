"""A worker runs one engine in a child process of the kernel."""
