"""llama.cpp's files: the container, and the models, tokenizers and adapters in it."""
