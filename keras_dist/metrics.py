# Written by api_gen.py from the export marks in the source. Do not edit.

"""The public metrics."""

from keras_dist.adapters.experts.load import ExpertLoad as ExpertLoad
