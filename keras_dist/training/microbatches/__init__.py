"""The accumulation stage that runs a batch as several smaller ones, with one update."""
