"""Runs in transformers' own environment, as `transformers_peer` does: random models of the families in its table."""

import json
import sys
from pathlib import Path

import torch
import transformers


def _loaded(folder):
    model, faults = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(faults.values()), faults
    return model.eval()


def _randomise(model):
    for name, weight in [*model.named_parameters(), *model.named_buffers()]:
        if "inv_freq" in name or not weight.is_floating_point():
            continue
        if name.endswith(("bias", "sinks", "A_log")):
            weight.normal_(0, 1 if name.endswith("sinks") else 0.2)
        elif weight.ndim == 1:  # a norm, which begins as 0 or 1
            weight.add_(torch.empty_like(weight).uniform_(-0.5, 0.5))
        else:
            inputs = weight.shape[1] if model.config.model_type == "gpt_oss" and weight.ndim == 3 else weight.shape[-1]
            weight.normal_(0, 1 if "embed" in name else inputs**-0.5)


@torch.no_grad()
def write(folder, config):
    """With its tensors as they are published."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config))
    _randomise(model)
    model.save_pretrained(folder)


def run(folder, ids, gradients_to=None):
    """Its logits, and the gradients of its loss in place of its weights."""
    model, ids = _loaded(folder), torch.tensor([ids])
    result = model(ids, labels=ids, output_attentions=True)
    if gradients_to:
        result.loss.backward()
        for weight in model.parameters():
            weight.data = torch.zeros_like(weight) if weight.grad is None else weight.grad
        model.save_pretrained(gradients_to)
    return {"logits": result.logits[0].tolist(), "last_patterns": result.attentions[-1][0, :, -1].tolist()}


@torch.no_grad()
def adapted_logits(folder, adapter, ids):
    import peft

    return peft.PeftModel.from_pretrained(_loaded(folder), adapter)(torch.tensor([ids])).logits[0].tolist()


def several(calls):
    return {key: globals()[function](**arguments) for key, (function, arguments) in calls.items()}


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(globals()[sys.argv[1]](**json.load(sys.stdin))))
