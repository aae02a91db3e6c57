"""The TensorFlow backend: DTensor's meshes, tensors and variables, with our own partitioner."""

from keras_dist.backends.protocol import Backend, Traits
from keras_dist.backends.tensorflow import arrays, autodiff, devices, origins, tracer, trainer
from keras_dist.backends.tensorflow.manual import TensorFlowManual
from keras_dist.backends.tensorflow.patches import PATCHES
from keras_dist.backends.tensorflow.processes import TensorFlowProcesses

_TRAITS = Traits(
    reads_tf_data=True,
    makes_slots_in_step=True,
    traces_each_shape=False,
    argmax_takes_nan=False,
    argmax_signs_zero_on=("cpu", "gpu", "tpu"),
    has_orbax_shards=False,
    knows_peak=False,
    branches_per_device=False,
    has_sparse_gradients=True,
    has_uneven_shards=False,
    can_offload=False,
    tensor_class="tensorflow:Tensor",
    own_ops=(("tensorflow:cast",), ("tensorflow:stop_gradient",)),
    ops_with_halos=("StridedSlice", "Slice", "Reshape"),
)
_MANUAL, _PROCESSES = TensorFlowManual(), TensorFlowProcesses()
BACKEND = Backend(
    devices, arrays, _MANUAL, _PROCESSES, trainer, autodiff, _TRAITS, PATCHES, tracer, origins
)
