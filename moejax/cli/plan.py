"""The command that says whether a model fits."""

import json
from dataclasses import asdict

from moejax.cli.job import Hosts
from moejax.cli.options import Json, Model, parse_mesh


def plan(
    model: Model,
    /,
    *,
    devices: str,
    mesh: str | None = None,
    context: int | None = None,
    batch: int = 1,
    as_json: Json = False,
    hosts: Hosts = Hosts(),
) -> None:
    """Say what a model takes of each device, and how fast it could decode. Reads headers only, and downloads nothing.

    Args:
        devices: Such as h100:4 or v5e:4x4. They need not be present.
        mesh: Such as data=2,expert=4. Default: all devices on expert.
        context: Tokens in each sequence's cache. Default: 8192.
        batch: Sequences at once.
    """
    from moejax.checkpoints.sources import open_outline
    from moejax.inference.plan import make_plan

    result = make_plan(open_outline(model), devices, None if mesh is None else parse_mesh(mesh), context, batch)
    if as_json:
        print(json.dumps(asdict(result)))
        return
    rows = {
        "mesh": ", ".join(f"{axis}={size}" for axis, size in result.mesh.items()),
        "split": ", ".join(result.split) or "nothing",
        "weights": f"{result.weight_bytes / 1e9:.2f} GB",
        "cache": f"{result.cache_bytes / 1e9:.2f} GB",
        "temporaries": f"{result.temporary_bytes / 1e9:.2f} GB",
        "each device": f"{result.bytes_per_device / 1e9:.2f} GB of {result.available_bytes / 1e9:.2f} GB",
        "fits": "yes" if result.fits else "no",
        "decoding": f"at most {result.decode_bound_tokens_per_second:,.0f} tokens/s by memory bandwidth, "
        f"or {result.decode_bound_at_full_context:,.0f} with the cache full",
    }
    for name, value in rows.items():
        print(f"{name:<13}{value}")
