"""The %llm magic: its lines, its completion and its cell output."""
