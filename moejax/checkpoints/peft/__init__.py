"""LoRA adapters in PEFT's folders."""
