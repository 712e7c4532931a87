"""Whether constrained replies validate, and what that costs: python -m benchmarks.constraints Q4_K_M.gguf"""

import json
import time
from pathlib import Path
from statistics import median
from typing import Any

import cyclopts
import jsonschema

import moejax
from tests.support.schemas import SCHEMAS

HOT = {"temperature": 1.5, "top_k": 0, "top_p": 1}


def _chat(schema: dict[str, Any]) -> list[dict[str, str]]:
    return [{"role": "user", "content": f"Make up a value for this schema: {json.dumps(schema)}"}]


def _validate(lm: moejax.LanguageModel, samples: int) -> None:
    each = [{"schema": schema, "seed": seed} for seed, schema in enumerate(SCHEMAS)]
    replies = lm.generate_batch(list(map(_chat, SCHEMAS)), each=each, n=-(-samples // len(SCHEMAS)), **HOT)
    valid = [
        jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker()).is_valid(
            json.loads(one.text)
        )
        for schema, own in zip(SCHEMAS, replies, strict=True)
        for one in own
    ]
    distinct = len({one.text for own in replies for one in own})
    print(f"{sum(valid):,} of {len(valid):,} samples validate; {distinct:,} are distinct")


def _compare(lm: moejax.LanguageModel, batch_size: int, sampling: dict[str, Any], rounds: int) -> None:
    """Free replies are given the lengths that the constrained ones have. The prompt is one token."""
    schemas = SCHEMAS * (1 if batch_size == 1 else 6)

    def timed(each: list[dict[str, Any]]) -> tuple[float, list[moejax.Completion]]:
        start = time.perf_counter()
        replies = lm.generate_batch([":"] * len(each), each=each, batch_size=batch_size, draft=None, **sampling)
        return time.perf_counter() - start, replies

    held = [{"schema": schema, "seed": seed} for seed, schema in enumerate(schemas)]
    lengths = [len(reply.token_ids) + 1 for reply in timed(held)[1]]
    held = [own | {"max_tokens": length} for own, length in zip(held, lengths, strict=True)]  # for caches of one size
    free = [{"max_tokens": length, "ignore_eos": True, "seed": seed} for seed, length in enumerate(lengths)]
    timed(free)
    ratios = [timed(held)[0] / timed(free)[0] for _ in range(rounds)]
    print(f"batch {batch_size:<3}{sampling}: {median(ratios):.2f} times the time ({min(ratios):.2f}-{max(ratios):.2f})")


def main(model: Path, samples: int = 1000, rounds: int = 3) -> None:
    lm = moejax.load(model)
    if samples:
        _validate(lm, samples)
    for batch_size in (1, 16):
        for sampling in ({"temperature": 0.7, "top_k": 20, "top_p": 0.8}, HOT):
            _compare(lm, batch_size, sampling, rounds)


if __name__ == "__main__":
    cyclopts.run(main)
