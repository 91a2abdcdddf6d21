"""The OpenAI-compatible endpoint. It translates, and leaves all model work to the engines."""
