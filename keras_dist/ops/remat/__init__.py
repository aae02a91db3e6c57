"""Activation checkpointing: the backward pass recomputes a block's activations."""
