# Written by api_gen.py from the export marks in the source. Do not edit.

"""The public callbacks."""

from keras_dist.tools.throughput import Throughput as Throughput
