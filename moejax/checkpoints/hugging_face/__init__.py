"""Folders of safetensors, as transformers and MLX have them. Their quantized forms are in `schemes`."""
