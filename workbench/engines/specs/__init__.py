"""A spec says, as data, how one engine differs from the others."""
