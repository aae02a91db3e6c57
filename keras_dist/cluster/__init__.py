"""Multi-process jobs: startup, agreement, failure detection, and each process's share of data."""
