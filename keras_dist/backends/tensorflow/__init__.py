"""Sharding with DTensor: its meshes, tensors and variables, and a partitioner of our own."""

from keras_dist.backends.protocol import Backend
from keras_dist.backends.tensorflow.arrays import TensorFlowBackend

BACKEND: Backend = TensorFlowBackend()
