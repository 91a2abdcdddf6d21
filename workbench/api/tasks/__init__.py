"""A task takes several requests: a tool loop, scoring, embedding, branching or a table."""
