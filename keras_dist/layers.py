# Written by api_gen.py from the export marks in the source. Do not edit.

"""The public layers."""

from keras_dist.parallel.experts.layer import MixtureOfExperts as MixtureOfExperts
