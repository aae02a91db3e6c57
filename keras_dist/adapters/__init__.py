"""Adapters that route the calls of Keras and KerasHub layers to the sharded `ops`."""
