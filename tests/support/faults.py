"""Loading a model as if on a TPU, whose kernels are interpreted, and of which one may be broken."""

from functools import partial

import jax
import jax.extend

from moejax.api import model_loader
from moejax.kernels.attention import pallas as attention
from moejax.kernels.dispatch import Target
from moejax.kernels.experts import pallas as experts

KERNELS = {"attention": attention, "experts": experts}
_UNLOWERED = jax.extend.core.Primitive("unheard_of")
_UNLOWERED.def_abstract_eval(lambda aval: aval)
FAULTS = {
    "lowering": _UNLOWERED.bind,
    "compiling": lambda array: jax.ffi.ffi_call("unregistered", array)(array),
    "values": lambda array: array * 1.1,
    "nan": lambda array: array / 0 * 0,
}


def pretend_to_be_on_a_tpu(set_attribute):
    set_attribute(model_loader, "Target", partial(Target, interpret=True, backend="tpu"))


def spoil(set_attribute, operation, fault):
    working = KERNELS[operation].run
    set_attribute(KERNELS[operation], "run", lambda *operands: jax.tree.map(FAULTS[fault], working(*operands)))
