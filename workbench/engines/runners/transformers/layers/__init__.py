"""These layers replace the library's where those are slow, or wrong for a packed row."""
