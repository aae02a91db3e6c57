"""Sharding with `jax.sharding.NamedSharding`."""

from keras_dist.backends.jax.arrays import JaxBackend
from keras_dist.backends.protocol import Backend

BACKEND: Backend = JaxBackend()
