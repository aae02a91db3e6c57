"""As on a TPU pod: JAX has every host's devices, but its processes share no store."""

import sys

import jax
import numpy as np
import pytest
from jax._src import distributed
from jax.sharding import NamedSharding, PartitionSpec

import keras_dist as kd
from keras_dist.backends import backend

address, index = sys.argv[1], int(sys.argv[2])
jax.config.update("jax_cpu_collectives_implementation", None)  # Nothing is sent, so none listens.
jax.distributed.initialize(address, 2, index, coordinator_bind_address=address)
sharding = NamedSharding(jax.sharding.Mesh(jax.devices(), ("all",)), PartitionSpec("all"))
spread = jax.make_array_from_callback((4,), sharding, np.arange(4).__getitem__)
joined, distributed.global_state = distributed.global_state, distributed.State()

with pytest.raises(ValueError, match=r"have not joined.*keras_dist.initialize\(\)"):
    kd.DeviceMesh((-1,), ("all",))
with pytest.raises(RuntimeError, match="Other processes hold parts"):
    backend().arrays.to_host(spread)

print("refused", flush=True)
joined.client.wait_at_barrier("done", 60_000)
distributed.global_state = joined
