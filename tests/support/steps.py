"""A step of training, made by hand."""

import numpy as np

from moejax.training.batches import Layout
from moejax.training.data import Step
from moejax.training.examples import Example


def step_of(ids, first_scored=1, length=None, rows=1):
    """One sequence, in each of some rows of this length."""
    example = Example(np.int32(ids), np.arange(len(ids)) >= first_scored)
    layout = Layout(rows, [length or len(ids) - 1], is_packed=rows > 1)
    return Step(layout.batches([[[example]]] * rows), rows * (len(ids) - first_scored))
