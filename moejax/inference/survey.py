"""Having a model's kernels checked as it loads, by tracing the steps that generating takes."""

from dataclasses import replace

import jax
from tqdm.auto import tqdm

from moejax.inference.runner import SMALLEST_CACHE, largest_chunk
from moejax.inference.slots import ROW_TOKENS, doublings
from moejax.inference.step import as_table, whole_step
from moejax.jax_settings import numpy_rules
from moejax.model import Decoder
from moejax.model.cache import LayerState, state_shapes


@numpy_rules()
def survey_kernels(model: Decoder) -> None:
    """Those for other work, such as batches and gradients, are checked when that is first traced."""
    setup, config = model.setup, model.config
    if not (setup.kernels.inspector and setup.kernels.support):
        return
    partition = replace(setup.partition, kernels=setup.kernels.for_surveying())
    surveying = Decoder(config, model.weights(), partition, setup.dtype)
    stages = list({jax.tree.structure(stage): stage for stage in surveying.stages()}.values())
    sizes = partition.splits, 1, SMALLEST_CACHE, setup.cache_dtype
    states = tuple(LayerState(state_shapes(config, stage.layer.recurrent, *sizes)) for stage in stages)
    heights = doublings(largest_chunk(partition.device.platform) // ROW_TOKENS)
    tables = [as_table([], 1, 1), *(as_table([], height, ROW_TOKENS) for height in heights)]
    for table in tqdm(tables, desc="Checking kernels", unit="step", delay=2, leave=False, disable=None):
        jax.eval_shape(whole_step, (surveying.ends, stages), states, table, table[:1, 0])
