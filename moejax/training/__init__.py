"""Fine-tuning: data, losses, the step, and the loop with its checkpoints."""
