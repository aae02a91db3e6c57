"""The table of the functions that keras-dist wraps in other packages, and its dispatcher."""
