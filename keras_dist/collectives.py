# Written by api_gen.py from the export marks in the source. Do not edit.

"""The public collectives."""

from keras_dist.ops.manual.collectives import all_reduce as all_reduce
from keras_dist.ops.manual.collectives import all_gather as all_gather
from keras_dist.ops.manual.collectives import reduce_scatter as reduce_scatter
from keras_dist.ops.manual.collectives import all_to_all as all_to_all
from keras_dist.ops.manual.collectives import permute as permute
from keras_dist.ops.manual.collectives import axis_index as axis_index
