"""GGUF models, through the low-level calls of llama-cpp-python. Nothing here imports torch."""
