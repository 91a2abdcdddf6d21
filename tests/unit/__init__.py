"""These tests start no process, open no socket and import no ML library."""
