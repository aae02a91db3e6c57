"""Work on one device's shard: manual regions, their collectives, and attention."""
