"""The models' published equations as a float64 loop, sharing nothing with moejax."""

import numpy as np

from tests.support.models import is_sparse


def softmax(x):
    odds = np.exp(x - x.max(-1, keepdims=True))
    return odds / odds.sum(-1, keepdims=True)


def rotations(config, positions):
    """As complex numbers, one for each position and pair."""
    size, theta = config["head_dim"], config["rope_theta"]
    speeds, length = theta ** (-np.arange(0, size, 2) / size), 1.0
    if yarn := config.get("rope_scaling"):
        fast, slow = size * np.log(yarn["original_max_position_embeddings"] / (2 * np.pi * np.array([32, 1])))
        ends = max(np.floor(fast / (2 * np.log(theta))), 0), min(np.ceil(slow / (2 * np.log(theta))), size - 1)
        speeds = speeds * np.interp(np.arange(size // 2), ends, [1, 1 / yarn["factor"]])
        length = 1 + 0.1 * np.log(yarn["factor"])
    angles = np.multiply.outer(np.atleast_2d(positions), speeds)
    for axis in range(1, len(angles)):  # height and width
        own = slice(axis, 3 * config["mrope_section"][axis], 3)
        angles[0, :, own] = angles[axis, :, own]
    return length * np.exp(1j * angles[0])


def forward(
    config,
    weights,
    ids,
    experts_per_token=None,
    route=None,
    positions=None,
    note=lambda name, expert, x: None,
    edit=None,
):
    """`note` is shown the rows that each matrix multiplies. `route` turns a layer's logits into shares.

    `edit(point, layer, x)` gives what a layer goes on with.
    """
    at = edit or (lambda point, layer, x: x)
    size, tokens = config["head_dim"], len(ids)
    turn = rotations(config, np.arange(tokens) if positions is None else positions)[:, None]
    residual = config.get("residual_multiplier", 1)

    def norm(x, name):
        return x / np.sqrt(np.mean(x**2, -1, keepdims=True) + config["rms_norm_eps"]) * weights[name]

    def multiply(x, name, expert=None):
        note(name, expert or 0, x=x)
        return x @ (weights[name] if expert is None else weights[name][expert]).T

    def heads(x, name, point, rotate=True):
        x = multiply(x, name).reshape(tokens, -1, size)
        x = norm(x, f"{name}_norm") if f"{name}_norm" in weights else x
        if rotate:
            pairs = (x[..., : size // 2] + 1j * x[..., size // 2 :]) * turn
            x = np.concatenate([pairs.real, pairs.imag], -1)
        x = at(point, int(name.split(".")[1]), x)
        return np.repeat(x, config["num_attention_heads"] // x.shape[1], axis=1).swapaxes(0, 1)

    def swiglu(x, pattern, expert=None):
        gate, up = (multiply(x, pattern.format(role), expert) for role in ("gate", "up"))
        return multiply(gate / (1 + np.exp(-gate)) * up, pattern.format("down"), expert)

    def by_slots(x, layer):
        logits = at("router_logits", layer, x @ weights[f"blk.{layer}.ffn_gate_inp"].T)
        ids = at("expert_ids", layer, np.argsort(-logits)[:, : experts_per_token or config["num_experts_per_tok"]])
        odds = np.take_along_axis(softmax(logits), ids, -1) * (ids >= 0)
        shares = at("expert_weights", layer, odds / np.maximum(odds.sum(-1, keepdims=True), 1e-300)) * (ids >= 0)

        def by_slot(rows, role):
            stack = weights[f"blk.{layer}.ffn_{role}_exps"]
            return np.array(
                [
                    [stack[e] @ row * (e >= 0) for e, row in zip(*own, strict=True)]
                    for own in zip(ids, rows, strict=True)
                ]
            )

        gate, up = (by_slot(x[:, None].repeat(ids.shape[1], 1), role) for role in ("gate", "up"))
        hidden = at("expert_hidden", layer, gate / (1 + np.exp(-gate)) * up)
        return (at("expert_outputs", layer, by_slot(hidden, "down")) * shares[..., None]).sum(1)

    def mixture(x, block):
        if edit:
            return by_slots(x, int(block[4:]))
        scores = softmax(multiply(x, f"{block}.ffn_gate_inp"))
        cut = np.sort(scores)[:, [-(experts_per_token or config["num_experts_per_tok"])]]
        shares = np.where(scores >= cut, scores, 0)
        shares /= shares.sum(-1, keepdims=True) if config["norm_topk_prob"] else 1
        if route:
            shares = route(x @ weights[f"{block}.ffn_gate_inp"].T, int(block[4:]))
        result = np.zeros(x.shape)
        for expert, share in enumerate(shares.T):
            result[share > 0] += share[share > 0, None] * swiglu(x[share > 0], block + ".ffn_{}_exps", expert)
        return result

    x = weights["token_embd"][ids] * config.get("embedding_multiplier", 1)
    for layer in range(config["num_hidden_layers"]):
        block, x = f"blk.{layer}", at("residual", layer, x)
        h = norm(x, f"{block}.attn_norm")
        scores = heads(h, f"{block}.attn_q", "queries") @ heads(h, f"{block}.attn_k", "keys").swapaxes(1, 2)
        scores = np.where(np.tri(tokens), scores * config.get("attention_multiplier", size**-0.5), -np.inf)
        mixed = (softmax(scores) @ heads(h, f"{block}.attn_v", "values", rotate=False)).swapaxes(0, 1)
        mixed = at("heads", layer, mixed).reshape(tokens, -1)
        x = x + residual * at("mixer_out", layer, multiply(mixed, f"{block}.attn_output"))
        h = at("mlp_in", layer, norm(x, f"{block}.ffn_norm"))
        fed = mixture(h, block) if is_sparse(config, layer) else swiglu(h, block + ".ffn_{}")
        x = x + residual * at("mlp_out", layer, fed)
    x = at("residual", config["num_hidden_layers"], x)
    return norm(x, "output_norm") @ weights.get("output", weights["token_embd"]).T / config.get("logits_scaling", 1)
