"""Any Engine in a child process, and any model in a keeper that outlives the kernel."""
