"""Choosing every layout of a step. Only the `jax_` and `tensorflow_` modules know a backend."""
