"""The supervisor keeps an Engine usable, with a self-test, a watchdog, restarts and idle unloading."""
