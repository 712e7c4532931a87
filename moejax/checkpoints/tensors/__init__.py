"""Tensors that are not read yet, whatever their file: views of them, and the check against a config."""
