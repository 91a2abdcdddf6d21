"""Any Engine, in a child process."""
