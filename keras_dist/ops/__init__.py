# Written by api_gen.py from the export marks in the source. Do not edit.

"""The public ops."""

from keras_dist.ops.loss.functions import token_log_probs as token_log_probs
from keras_dist.ops.loss.functions import entropy as entropy
from keras_dist.ops.loss.functions import kl_divergence as kl_divergence
