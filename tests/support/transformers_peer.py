"""Runs in transformers' own environment: a JSON request on standard input, the answer in a JSON file."""

import json
import sys
from pathlib import Path

import torch
import transformers


def _loaded(folder):
    """transformers only warns of a weight that it makes up, or leaves unused."""
    model, faults = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(faults.values()), faults
    return model


def logits(folder, ids, resave_to=None):
    model = _loaded(folder)
    if resave_to:
        model.save_pretrained(resave_to, save_original_format=False)
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].tolist()


@torch.no_grad()
def adapted_logits(folder, adapter, ids):
    import peft

    model = peft.PeftModel.from_pretrained(_loaded(folder), adapter)
    return model(torch.tensor([ids])).logits[0].tolist()


@torch.no_grad()
def write_peft(folder, adapter, ids, settings, dtype="float32"):
    """With both factors random. Returns the logits."""
    import peft

    torch.manual_seed(0)
    model = peft.get_peft_model(_loaded(folder), peft.LoraConfig(task_type="CAUSAL_LM", **settings)).eval()
    factors = [weight for name, weight in model.named_parameters() if "lora_" in name]
    for factor in factors:
        factor.copy_(factor.normal_(0, 0.1).to(getattr(torch, dtype)))
    result = model(torch.tensor([ids])).logits[0].tolist()
    for factor in factors:
        factor.data = factor.data.to(getattr(torch, dtype))
    model.save_pretrained(adapter)
    return result


@torch.no_grad()
def write_mixtral(folder, ids):
    """Small and lopsided, with random weights. Returns its logits, and its greedy reply."""
    torch.manual_seed(0)
    config = transformers.MixtralConfig(
        vocab_size=300, hidden_size=96, intermediate_size=160, num_hidden_layers=3, num_attention_heads=6,
        num_key_value_heads=2, num_local_experts=5, num_experts_per_tok=2, max_position_embeddings=512,
    )  # fmt: skip
    model = transformers.MixtralForCausalLM(config).eval()
    for weight in model.parameters():
        weight.normal_(1 if weight.ndim == 1 else 0, 0.15)
    model.save_pretrained(folder)
    prompt = torch.tensor([ids])
    reply = model.generate(prompt, max_new_tokens=8, do_sample=False)[0, len(ids) :]
    return {"logits": model(prompt).logits[0].tolist(), "reply": reply.tolist()}


@torch.no_grad()
def attention_patterns(folder, ids):
    """As [layers, heads, queries, keys], of the layers that attend."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    return [each[0].tolist() for each in model(torch.tensor([ids]), output_attentions=True).attentions]


def end_ids(folder):
    return transformers.GenerationConfig.from_pretrained(folder).eos_token_id


def gradients(folder, ids, balance_loss, saved_to):
    """Returns the whole loss and the auxiliary one."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, router_aux_loss_coef=balance_loss
    )
    ids = torch.tensor(ids)
    result = model(ids[:, :-1], labels=ids[:, :-1], shift_labels=ids[:, 1:].contiguous(), output_router_logits=True)
    result.loss.backward()
    for weight in model.parameters():
        weight.data = weight.grad
    model.save_pretrained(saved_to)
    return [result.loss.item(), result.aux_loss.item()]


def hooks(folder, clean, corrupt):
    """What experiments/interpret.py measures, by hooks on the input of each layer and of the final norm."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    places = [*model.model.layers, model.model.norm]

    def run(ids, change=lambda layer, x: x):
        seen = []

        def hook(_, arguments):
            seen.append(change(len(seen), arguments[0]))
            return seen[-1], *arguments[1:]

        handles = [place.register_forward_pre_hook(hook) for place in places]
        logits = model(torch.tensor([ids]), use_cache=False).logits[0, -1]
        for handle in handles:
            handle.remove()
        return logits, torch.cat(seen)

    (answers, good), (others, bad) = run(clean), run(corrupt)

    def lead(logits):
        return logits[..., answers.argmax()] - logits[..., others.argmax()]

    def patched(layer, token):
        chosen = (torch.arange(len(clean)) == token)[:, None]
        return lead(
            run(corrupt, lambda at, x: torch.where(chosen, good[at], x) if at == layer else x)[0] - others
        ).item()

    nudges = torch.zeros_like(good, requires_grad=True)
    lead(run(corrupt, lambda at, x: x + nudges[at])[0]).backward()
    return {
        "Lens": lead(model.lm_head(model.model.norm(good)) / getattr(model.config, "logits_scaling", 1)).tolist(),
        "Patching": [[patched(layer, token) for token in range(len(clean))] for layer in range(len(places))],
        "Gradient": (nudges.grad * (good - bad)).sum(-1).tolist(),
    }


def _multimodal_model(kind, text):
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "deepstack_visual_indexes": [0]}
    parts = {"text_config": text, "vision_config": vision | {"out_hidden_size": text["hidden_size"]}}
    if kind == "vl":
        return transformers.Qwen3VLMoeForConditionalGeneration(transformers.Qwen3VLMoeConfig(**parts))
    audio = {"encoder_layers": 1, "d_model": 40, "encoder_ffn_dim": 32, "downsample_hidden_size": 8}
    config = transformers.Qwen3OmniMoeConfig(thinker_config=parts | {"audio_config": audio}, enable_audio_output=False)
    if kind == "thinker":
        return transformers.Qwen3OmniMoeThinkerForConditionalGeneration(config.thinker_config)
    return transformers.Qwen3OmniMoeForConditionalGeneration(config)


@torch.no_grad()
def write_multimodal(kind, text, folders, ids, embeddings, positions, deepstack):
    """In the original layout and in version 5's. Returns logits for the ids, and for the other inputs."""
    torch.manual_seed(0)
    model = _multimodal_model(kind, text).eval()
    for weight in model.parameters():
        weight.uniform_(0.5, 1.5) if weight.ndim == 1 else weight.normal_(0, weight.shape[-1] ** -0.5)
    for folder, original in zip(folders, (True, False), strict=True):
        model.save_pretrained(folder, save_original_format=original)
    thinker, every_token = getattr(model, "thinker", model), torch.ones(1, len(embeddings), dtype=torch.bool)
    hidden = getattr(thinker.model, "language_model", thinker.model)(
        inputs_embeds=torch.tensor([embeddings]),
        position_ids=torch.tensor(positions)[:, None],
        visual_pos_masks=every_token,
        deepstack_visual_embeds=list(torch.tensor(deepstack)),
        attention_mask=every_token,
    ).last_hidden_state
    return [thinker(input_ids=torch.tensor([ids])).logits[0].tolist(), thinker.lm_head(hidden)[0].tolist()]


def tokenize(folder, texts, chats):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompts = [tokenizer.apply_chat_template(chat.pop("messages"), tokenize=False, **chat) for chat in chats]
    return {"prompts": prompts, "ids": [tokenizer.encode(text) for text in texts + prompts]}


def harness(folder, tasks, context):
    import lm_eval.tasks

    settings = {"pretrained": folder, "dtype": "float32", "max_length": context}
    manager = lm_eval.tasks.TaskManager(include_defaults=False)
    report = lm_eval.simple_evaluate("hf", settings, tasks, device="cpu", task_manager=manager)
    return json.loads(json.dumps({key: report[key] for key in ("results", "samples")}, default=str))


def write_qwen_tokenizer(folder, tokens, merges, special, added, template):
    vocabulary = {token: id_ for id_, token in enumerate(tokens + special)}
    tokenizer = transformers.Qwen2Tokenizer(vocab=vocabulary, merges=[tuple(merge.split()) for merge in merges])
    tokenizer.add_tokens(
        [transformers.AddedToken(token, special=token in special, normalized=False) for token in special + added]
    )
    tokenizer.chat_template = template
    return tokenizer.save_pretrained(folder)


def several(calls):
    """For the price of one start. Each call is a function's name and its arguments."""
    return {key: globals()[function](**arguments) for key, (function, arguments) in calls.items()}


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(globals()[sys.argv[1]](**json.load(sys.stdin))))
