# Written by api_gen.py from the export marks in the source. Do not edit.

"""The public layers."""

from keras_dist.adapters.experts.layer import MixtureOfExperts as MixtureOfExperts
