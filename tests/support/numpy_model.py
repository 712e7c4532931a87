"""The models' published equations as a float64 loop, sharing nothing with moejax."""

import numpy as np

from tests.support.hybrids import delta_sizes
from tests.support.models import is_sparse


def softmax(x):
    odds = np.exp(x - x.max(-1, keepdims=True))
    return odds / odds.sum(-1, keepdims=True)


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def convolve(channels, filters):
    """Tokens lead, and taps come last."""
    line = np.concatenate([np.zeros((filters.shape[-1] - 1, *channels.shape[1:])), channels])
    mixed = (np.lib.stride_tricks.sliding_window_view(line, filters.shape[-1], axis=0) * filters).sum(-1)
    return mixed * sigmoid(mixed)


def recur(queries, keys, values, log_decays, strengths, xp=np):
    """The delta rule, token by token. All lead with [tokens, value heads]."""
    queries, keys = (x / xp.sqrt((x**2).sum(-1, keepdims=True) + 1e-6) for x in (queries, keys))
    state, results = xp.zeros((*keys.shape[1:], values.shape[-1])), []
    for query, key, value, log_decay, strength in zip(queries, keys, values, log_decays, strengths, strict=True):
        state = state * xp.exp(log_decay)[:, None, None]
        update = strength[:, None] * (value - xp.einsum("hkv,hk->hv", state, key))
        state = state + key[:, :, None] * update[:, None]
        results.append(xp.einsum("hkv,hk->hv", state, query) / query.shape[-1] ** 0.5)
    return xp.stack(results)


def rotations(config, positions):
    """As complex numbers, one for each position and pair."""
    size, theta = int(config["head_dim"] * config.get("partial_rotary_factor", 1)), config["rope_theta"]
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
    residual, hybrid = config.get("residual_multiplier", 1), "full_attention_interval" in config

    def norm(x, name):
        scale = weights[name] + (hybrid and "ssm" not in name)
        return x / np.sqrt(np.mean(x**2, -1, keepdims=True) + config["rms_norm_eps"]) * scale

    def multiply(x, name, expert=None):
        note(name, expert or 0, x=x)
        return x @ (weights[name] if expert is None else weights[name][expert]).T

    def heads(x, name, point, rotate=True):
        x = multiply(x, name).reshape(tokens, -1, size)
        x = x[:, ::2] if hybrid and point == "queries" else x
        x = norm(x, f"{name}_norm") if f"{name}_norm" in weights else x
        if rotate:
            real, imaginary, rest = np.split(x, [turn.shape[-1], 2 * turn.shape[-1]], axis=-1)
            pairs = (real + 1j * imaginary) * turn
            x = np.concatenate([pairs.real, pairs.imag, rest], -1)
        x = at(point, int(name.split(".")[1]), x)
        return np.repeat(x, config["num_attention_heads"] // x.shape[1], axis=1).swapaxes(0, 1)

    def attention(h, block):
        scores = heads(h, f"{block}.attn_q", "queries") @ heads(h, f"{block}.attn_k", "keys").swapaxes(1, 2)
        scores = np.where(np.tri(tokens), scores * config.get("attention_multiplier", size**-0.5), -np.inf)
        patterns = np.tril(at("attention", int(block[4:]), softmax(scores).swapaxes(0, 1)).swapaxes(0, 1))
        mixed = (patterns @ heads(h, f"{block}.attn_v", "values", rotate=False)).swapaxes(0, 1)
        gates = sigmoid(h @ weights[f"{block}.attn_q"].T).reshape(tokens, -1, size)[:, 1::2] if hybrid else 1
        return mixed * gates, "attn_output"

    def delta_net(h, block):
        keys, count, key, _ = delta_sizes(config)
        mixed = convolve(multiply(h, f"{block}.attn_qkv"), weights[f"{block}.ssm_conv1d"])
        *cues, values = np.split(mixed, [keys * key, 2 * keys * key], axis=1)
        cues = [cue.reshape(tokens, keys, key).repeat(count // keys, axis=1) for cue in cues]
        if f"{block}.ssm_ba" in weights:
            b, a = np.moveaxis(multiply(h, f"{block}.ssm_ba").reshape(tokens, keys, 2, -1), 2, 0).reshape(2, tokens, -1)
        else:
            b, a = (multiply(h, f"{block}.ssm_{name}") for name in ("beta", "alpha"))
        decays = -np.exp(weights[f"{block}.ssm_a"]) * np.logaddexp(0, a + weights[f"{block}.ssm_dt.bias"])
        found = norm(recur(*cues, values.reshape(tokens, count, -1), decays, sigmoid(b)), f"{block}.ssm_norm")
        gates = multiply(h, f"{block}.attn_gate").reshape(found.shape)
        return found * gates * sigmoid(gates), "ssm_out"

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
        h = at("mixer_in", layer, norm(x, f"{block}.attn_norm"))
        mixed, last = (delta_net if f"{block}.ssm_a" in weights else attention)(h, block)
        mixed = at("heads", layer, mixed).reshape(tokens, -1)
        x = x + residual * at("mixer_out", layer, multiply(mixed, f"{block}.{last}"))
        h = at("mlp_in", layer, norm(x, f"{block}.post_attention_norm" if hybrid else f"{block}.ffn_norm"))
        fed = mixture(h, block) if is_sparse(config, layer) else swiglu(h, block + ".ffn_{}")
        if f"{block}.ffn_up_shexp" in weights:
            share = sigmoid(multiply(h, f"{block}.ffn_gate_inp_shexp"))
            fed = fed + at("shared_out", layer, share * swiglu(h, block + ".ffn_{}_shexp"))
        x = x + residual * at("mlp_out", layer, fed)
    x = at("residual", config["num_hidden_layers"], x)
    return norm(x, "output_norm") @ weights.get("output", weights["token_embd"]).T / config.get("logits_scaling", 1)
