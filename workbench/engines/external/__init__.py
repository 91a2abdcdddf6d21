"""These modules wrap a whole server as an Engine, whether we start it or it already runs."""
