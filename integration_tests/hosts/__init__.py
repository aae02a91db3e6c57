"""Scripts that the tests of several processes launch."""
