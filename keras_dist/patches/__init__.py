"""The one table of what keras-dist wraps in other packages."""
