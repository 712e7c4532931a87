"""The reward of configs/grpo.yaml."""

import moejax


def is_right(record: dict[str, str], completion: moejax.Completion) -> bool:
    """The reply is the sorted list and nothing else, and then ends."""
    return completion.finish_reason == "stop" and completion.text == record["answer"]
