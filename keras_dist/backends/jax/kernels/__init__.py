"""Ops that need an implementation of their own on a mesh."""
