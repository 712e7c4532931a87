"""Driving the engine by hand."""

import numpy as np

from moejax.inference.sampling import Sampling

GREEDY = Sampling(temperature=0)


def prompts(*lengths):
    return [np.random.default_rng(length).integers(0, 256, length).tolist() for length in lengths]


def new_engine(lm, slots=4, **settings):
    return lm._session().engine(slots, 1024, **settings)


def submit(engine, *requests):
    replies = list(map(engine.reply_to, requests))
    for reply in replies:
        engine.add(reply)
    return replies


def answered(engine, *requests):
    replies = submit(engine, *requests)
    while not engine.idle:
        engine.step()
    return replies
