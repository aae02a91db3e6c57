"""`keras-dist check`, which tests an installation on this machine's devices."""
