"""Whatever keeps an Engine fit for use: the self-test, the watchdog, restarts and unloading."""
