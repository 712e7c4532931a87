"""llama.cpp's `mmproj`: a GGUF file with a model's encoders."""
