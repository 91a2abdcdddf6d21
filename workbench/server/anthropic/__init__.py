"""These routes speak Anthropic's Messages protocol."""
