"""The distributions, each of which decides the layouts of variables, batches and outputs."""
