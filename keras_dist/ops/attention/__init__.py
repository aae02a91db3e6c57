"""Sharded attention that never materializes a tokens x tokens matrix of scores or masks."""
