"""Runs in transformers' own environment: a few steps of TRL's trainers, by plain SGD on all the records at once."""

import json
import os
import sys
import tempfile
from pathlib import Path

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import datasets
import peft
import torch
import transformers
import trl


class _WithGivenSamples(trl.GRPOTrainer):
    """`samples` are by a prompt's text: for each reply, its ids with any end token, and its reward."""

    samples: dict

    def _generate_single_turn(self, prompt_ids, images, num_generations):
        prompts = self.processing_class.batch_decode(prompt_ids)
        return [self.samples[prompt][at % num_generations][0] for at, prompt in enumerate(prompts)], None, None


class _KeepingGradients(transformers.TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.latest = {weight: weight.grad.clone() for weight in model.parameters() if weight.requires_grad}


def _train(folder, adapter, saved_to, method, records, rate, settings, samples=None):
    base = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.pad_token = tokenizer.eos_token
    model = peft.PeftModel.from_pretrained(base, adapter, is_trainable=True)
    with tempfile.TemporaryDirectory() as scratch:
        config = getattr(trl, f"{method}Config")(
            scratch, optim="sgd", learning_rate=rate, lr_scheduler_type="constant", max_grad_norm=0, logging_steps=1,
            per_device_train_batch_size=len(records) * settings.get("num_generations", 1), router_aux_loss_coef=0.0,
            use_cpu=True, bf16=False, gradient_checkpointing=False, report_to="none", save_strategy="no", **settings,
        )  # fmt: skip
        shared = {"args": config, "train_dataset": datasets.Dataset.from_list(records), "processing_class": tokenizer}
        if samples:

            def reward(prompts, completion_ids, **_):
                pairs = zip(prompts, completion_ids, strict=True)
                return [next(value for ids, value in samples[prompt] if ids == own) for prompt, own in pairs]

            trainer = _WithGivenSamples(model, reward, **shared)
            trainer.samples = samples
        else:
            trainer = getattr(trl, f"{method}Trainer")(model, **shared)
        trainer.add_callback(gradients := _KeepingGradients())
        trainer.train()
    for weight, gradient in gradients.latest.items():
        weight.data = gradient
    model.save_pretrained(saved_to, selected_adapters=["default"])
    return [row for row in trainer.state.log_history if "loss" in row]


def train(runs):
    """For each run by name, what TRL logged at each step. The last one's gradients are saved as an adapter."""
    return {name: _train(**run) for name, run in runs.items()}


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(globals()[sys.argv[1]](**json.load(sys.stdin))))
