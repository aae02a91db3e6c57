"""The summary, dry runs, callbacks and the command line."""
