# Written by api_gen.py from the export marks in the source. Do not edit.

"""The public optimizers."""

from keras_dist.training.adamw8bit import AdamW8bit as AdamW8bit
