"""A step of training, made by hand."""

import numpy as np

from moejax.training.batches import Layout
from moejax.training.data import Step
from moejax.training.examples import Example


def step_of(ids, first_scored=1, length=None):
    """One sequence, in a row of this length."""
    example = Example(np.int32(ids), np.arange(len(ids)) >= first_scored)
    return Step(Layout(1, [length or len(ids) - 1], is_packed=False).batches([[[example]]]), len(ids) - first_scored)
