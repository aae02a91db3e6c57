"""The JAX backend, which shards with `jax.sharding.NamedSharding`."""

from keras_dist.backends.jax import arrays, autodiff, devices, manual, origins, tracer, trainer
from keras_dist.backends.jax.kernels import catalog
from keras_dist.backends.jax.patches import PATCHES
from keras_dist.backends.jax.pipeline import staging
from keras_dist.backends.jax.processes import PROCESSES
from keras_dist.backends.protocol import Backend, Traits

TRAITS = Traits(
    reads_tf_data=False,
    makes_slots_in_step=False,
    traces_each_shape=True,
    argmax_takes_nan=True,
    argmax_signs_zero_on=("cpu",),
    has_orbax_shards=True,
    knows_peak=True,
    branches_per_device=True,
    has_sparse_gradients=False,
    has_uneven_shards=True,
    can_offload=True,
    tensor_class="jax.core:Tracer",
    own_ops=(("jax.core:Tracer.astype",), ("jax.lax:stop_gradient",)),
    ops_with_halos=(
        *"slice dynamic_slice dynamic_update_slice pad concatenate split rev reshape".split(),
        *"conv_general_dilated reduce_window_sum reduce_window_max reduce_window_min".split(),
    ),
)
BACKEND = Backend(
    *(devices, arrays, manual, PROCESSES, trainer, autodiff, TRAITS, PATCHES),
    *(tracer, origins, catalog, staging),
)
