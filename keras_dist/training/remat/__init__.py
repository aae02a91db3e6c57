"""Chooses the blocks of a model that a train step checkpoints."""
