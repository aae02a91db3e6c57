"""Every use of a private Keras name, attributes included, under one name for all versions."""

from keras_dist.compat.data import *
from keras_dist.compat.files import *
from keras_dist.compat.graphs import *
from keras_dist.compat.layers import *
from keras_dist.compat.lookup import *
from keras_dist.compat.losses import *
from keras_dist.compat.quantization import *
from keras_dist.compat.scopes import *
from keras_dist.compat.trainer import *
from keras_dist.compat.variables import *
