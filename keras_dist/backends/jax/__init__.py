"""Sharding with `jax.sharding.NamedSharding`."""

from keras_dist.backends.jax import arrays, autodiff, devices, tracer, trainer
from keras_dist.backends.jax.kernels import attention
from keras_dist.backends.jax.manual import JaxManual
from keras_dist.backends.jax.patches import PATCHES
from keras_dist.backends.jax.processes import PROCESSES
from keras_dist.backends.protocol import Backend, Traits

_TRAITS = Traits(
    reads_tf_data=False,
    makes_slots_in_step=False,
    traces_each_shape=True,
    argmax_takes_nan=True,
    argmax_signs_zero_on=("cpu",),
    has_orbax_shards=True,
    knows_peak=True,
)
BACKEND = Backend(
    devices, arrays, JaxManual(), PROCESSES, trainer, tracer, autodiff, attention, _TRAITS, PATCHES
)
