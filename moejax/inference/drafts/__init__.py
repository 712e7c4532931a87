"""Speculative decoding: a drafter guesses the next tokens, and the model checks them all in one step.

The engine samples each place as it always would, and goes on only while the draft agrees. So a draft decides how many
tokens a step gives, and never which.
"""

from moejax.inference.drafts.checking import DraftStep
from moejax.inference.drafts.drafter import Drafter, Fed, MakeDrafter
from moejax.inference.drafts.from_model import HeadDrafter, ModelDrafter
from moejax.inference.drafts.lookup import LookupDrafter

__all__ = ["DraftStep", "Drafter", "Fed", "HeadDrafter", "LookupDrafter", "MakeDrafter", "ModelDrafter"]
