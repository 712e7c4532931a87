"""Ways to damage a good input a little. Each takes a `random.Random`, so that a seed repeats a case."""

import copy
import json
import re
import struct

_ODD_VALUES = [
    None, True, False, 0, 1, -1, 3, 2**31, 2**63, 10**30, 0.5, -0.0, 1e308, float("nan"), float("inf"), "", "x", "1",
    "\ud800", "\0", "(", "x" * 5000, [], [0], [-1, 2**40], [[]], [None], ["x"], [{}], {}, {"x": 1}, {"type": []},
]  # fmt: skip
_ODD_NUMBERS = [0, 1, 2, 7, 8, 9, 12, 255, 2**16, 2**31 - 1, 2**31, 2**32 - 1, 0x7FC00000]
_ODD_TEXTS = [*"\n\t\0\"'\\{}[]<>=:,-.&*!%é\ufeff", "9" * 5000, "[" * 2000, "1e999", "-1", "\r\n"]


def _places(value):
    """Every (container, key). Of a long container only a few, or a vocabulary would take nearly all the draws."""
    keys = list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys[:3] if len(keys) > 80 else keys:
        yield value, key
        yield from _places(value[key])


def mutated_value(rng, value):
    root = [copy.deepcopy(value)]
    for _ in range(rng.choice([1, 1, 2])):
        places = list(_places(root))
        container, key = rng.choice(places)
        draw = rng.random()
        if draw < 0.15 and container is not root:
            del container[key]
        elif draw < 0.3:
            other, its_key = rng.choice(places)
            container[key] = copy.deepcopy(other[its_key])
        else:
            container[key] = copy.deepcopy(rng.choice(_ODD_VALUES))
    return root[0]


def mutated_text(rng, text):
    for _ in range(rng.choice([1, 2, 3])):
        start, other = rng.randint(0, len(text)), rng.randint(0, len(text))
        new = rng.choice(["", rng.choice(_ODD_TEXTS), text[other : other + rng.randint(1, 30)]])
        text = text[:start] + new + text[start + rng.choice([0, 0, 1, 8]) :]
    return text


def mutated_bytes(rng, data):
    """Headers keep their types and sizes just after their names, so most changes go there."""
    if rng.random() < 0.1:
        return data[: rng.randrange(len(data))]
    after_names = [found.end() for found in re.finditer(rb"[a-z_]{3,}\.[a-z_.0-9]{3,}", data)]
    start = rng.choice(after_names) if after_names and rng.random() < 0.8 else rng.randrange(min(len(data), 256))
    at = start + rng.choice([0, 4, 4, 8, 12, 20, rng.randrange(32)])
    new = rng.choice([struct.pack("<I", rng.choice(_ODD_NUMBERS)), rng.randbytes(1)])
    return data[:at] + new + data[at + len(new) :]


def mutated_file(rng, path):
    data = path.read_bytes()
    if path.suffix == ".json":
        return json.dumps(mutated_value(rng, json.loads(data))).encode()
    if path.suffix in (".yaml", ".jsonl", ".txt", ".jinja"):
        return mutated_text(rng, data.decode()).encode()
    if path.suffix == ".safetensors" and rng.random() < 0.8:
        end = 8 + int.from_bytes(data[:8], "little")
        header = json.dumps(mutated_value(rng, json.loads(data[8:end]))).encode()
        return len(header).to_bytes(8, "little") + header + data[end:]
    return mutated_bytes(rng, data)
