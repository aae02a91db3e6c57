"""Manual regions, in which the user works on one device's shard, and their collectives."""
