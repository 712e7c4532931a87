"""A step of training, made by hand."""

import numpy as np

from moejax.training.data import Step
from moejax.training.examples import Example
from moejax.training.packing import batches_of


def step_of(ids, first_scored=1, length=None):
    """One sequence, in a row of this length."""
    example = Example(np.int32(ids), np.arange(len(ids)) >= first_scored)
    return Step(batches_of([[[example]]], 1, [length or len(ids) - 1], is_packed=False), len(ids) - first_scored)
