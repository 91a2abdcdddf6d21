"""These tasks may each take several requests: tool loops, scoring, embedding, branching and tables."""
