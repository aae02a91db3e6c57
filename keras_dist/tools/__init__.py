"""Looking at a sharded model."""
