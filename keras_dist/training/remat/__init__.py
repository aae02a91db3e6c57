"""Choosing the blocks of a model that a train step rematerializes."""
