"""Saving and loading sharded models in Keras's own formats, and backups."""
