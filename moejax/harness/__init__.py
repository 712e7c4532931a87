"""A model for lm-evaluation-harness. Importing this registers it there as "moejax"."""

from moejax.errors import require_extra

require_extra("eval", "lm_eval")

from moejax.harness.model import MoejaxLM  # noqa: E402

__all__ = ["MoejaxLM"]
