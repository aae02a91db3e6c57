"""Attention on a mesh, with no tensor of tokens x tokens: neither scores nor masks."""
