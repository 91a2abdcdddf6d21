"""Everything that turns a Request into Events."""
