"""`keras-dist check`: proving an installation on the devices at hand."""
