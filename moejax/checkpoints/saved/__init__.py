"""Our own format: a folder with a manifest, a tokenizer and an Orbax checkpoint for each layer."""
