"""Sharded attention, losses, experts, lookups and rematerialization, as functions of tensors."""
