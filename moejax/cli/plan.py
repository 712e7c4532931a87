"""The command that says what a model would take of some devices."""

import json
from dataclasses import asdict
from typing import Any

from moejax.cli.job import Hosts
from moejax.cli.options import Json, Model, parse_mesh
from moejax.errors import MoejaxError


def _gigabytes(size: int) -> str:
    return f"{size / 1e9:.2f} GB"


def _rows(result: Any, memory: dict[str, int], speed: dict[str, str]) -> dict[str, str]:
    sizes = {"weights": result.weight_bytes, **memory, "temporaries": result.temporary_bytes}
    return {
        "mesh": ", ".join(f"{axis}={size}" for axis, size in result.mesh.items()),
        "split": ", ".join(result.split) or "nothing",
        **{name: _gigabytes(size) for name, size in sizes.items()},
        "each device": f"{_gigabytes(result.bytes_per_device)} of {_gigabytes(result.available_bytes)}",
        "fits": "yes" if result.fits else "no",
        **speed,
    }


def _of_inference(result: Any) -> dict[str, str]:
    decoding = (
        f"at most {result.decode_bound_tokens_per_second:,.0f} tokens/s by memory bandwidth, "
        f"or {result.decode_bound_at_full_context:,.0f} with the cache full"
    )
    speed = {"decoding": decoding}
    if offloading := result.offloading:
        speed = {
            "offloaded": f"the experts of {offloading.layers} layers, which leaves "
            f"{_gigabytes(offloading.device_bytes)} of weights; {_gigabytes(offloading.host_bytes)} of them in the "
            f"host's memory, and {_gigabytes(offloading.disk_bytes)} on disk",
            "decoding": f"at most {offloading.decode_bound_tokens_per_second:,.1f} tokens/s, if routing is even",
        }
    return _rows(result, {"cache": result.cache_bytes}, speed)


def _of_training(result: Any) -> dict[str, str]:
    speed = {
        "a step": f"{result.tokens_per_step:,} tokens, for {result.trained_parameters:,} parameters",
        "sent in it": f"{_gigabytes(result.sent_over_expert)} over expert and {_gigabytes(result.sent_over_data)} "
        "over data, by each device",
        "training": f"at most {result.bound_tokens_per_second:,.0f} tokens/s by arithmetic",
    }
    return _rows(result, {"state": result.state_bytes, "activations": result.activation_bytes}, speed)


def plan(
    model: Model,
    /,
    *,
    devices: str,
    mesh: str | None = None,
    context: int | None = None,
    batch: int | None = None,
    memory: str | None = None,
    host_memory: str | None = None,
    train: bool = False,
    lora_rank: int | None = None,
    as_json: Json = False,
    hosts: Hosts = Hosts(),
) -> None:
    """Say what a model takes of each device, to decode or to train. Reads headers only, and downloads nothing.

    Args:
        devices: Such as h100:4, v5e:4x4 or cpu. They need not be present.
        mesh: Such as data=2,expert=4. Default: auto.
        context: Tokens in each sequence's cache (8192), or with --train in each row (512).
        batch: Sequences at once (1), or with --train rows (the mesh's data).
        memory: The most that weights may take on each device, such as 8GB. Default: what fits.
        host_memory: For experts that the devices have no room for. Default: this machine's.
        train: Plan a step of finetune.
        lora_rank: With --train. Default: 8. At 0 the weights themselves are trained, and an alias is in bfloat16.
    """
    from moejax.checkpoints.sources import open_outline
    from moejax.inference.plan import make_plan
    from moejax.training.plan import make_training_plan

    if lora_rank is not None and not train:
        raise MoejaxError("--lora-rank goes with --train")
    if train and (memory or host_memory):
        raise MoejaxError(
            "--train plans for a model that is all on its devices, and takes no --memory or --host-memory"
        )
    outline, sizes = open_outline(model, floats=lora_rank == 0), None if mesh is None else parse_mesh(mesh)
    result: Any
    if train:
        result = make_training_plan(outline, devices, sizes, context, batch, 8 if lora_rank is None else lora_rank)
    else:
        result = make_plan(outline, devices, sizes, context, 1 if batch is None else batch, memory, host_memory)
    if as_json:
        print(json.dumps(asdict(result)))
        return
    for name, value in (_of_training if train else _of_inference)(result).items():
        print(f"{name:<13}{value}")
