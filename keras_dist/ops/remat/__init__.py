"""Rematerialization: the backward pass computes a block again, and need not keep its insides."""
