"""Sharding with `jax.sharding.NamedSharding`."""

from keras_dist.backends.jax.backend import JaxBackend
from keras_dist.backends.protocol import Backend

BACKEND: Backend = JaxBackend()
