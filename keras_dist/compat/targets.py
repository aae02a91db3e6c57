"""The private functions of Keras that the table of patches wraps, as "module:attribute"."""

import keras

from keras_dist.compat.lookup import IS_KERAS_3_15, name_in
from keras_dist.compat.trainer import trainer_module

_BACKEND = f"keras.src.backend.{keras.backend.backend()}"
_OPS = "keras.src.backend:" if IS_KERAS_3_15 else "keras.src.backend:ops."
_SAVING = "keras.src.saving.saving_lib:"

_TRAINER_CLASS = name_in(trainer_module(), "JAXTrainer", "TensorFlowTrainer", "Trainer")
TRAINER = f"{_BACKEND}.trainer:{_TRAINER_CLASS}"
COMPILE = f"keras.src.trainers.trainer:{'Trainer' if IS_KERAS_3_15 else 'BaseTrainer'}.compile"
SYMBOLIC_BUILD = f"{TRAINER}._symbolic_build"
READ_JAX_STATE = f"{TRAINER}._get_jax_state"
SYNC_JAX_STATE = f"{TRAINER}.{'jax_state_sync' if IS_KERAS_3_15 else 'state_sync'}"
_PLACER = "_distribute_data" if IS_KERAS_3_15 else "_data_to_jax_arrays_on_devices"
PLACE_JAX_BATCH = f"{_BACKEND}.trainer:{_PLACER}"
MAKE_ADAPTER = "keras.src.trainers.data_adapters:get_data_adapter"
ENUMERATE_STEPS = "keras.src.trainers.epoch_iterator:EpochIterator._enumerate_iterator"

RUN_INITIALIZER = "keras:Variable._initialize_with_initializer"
SET_FIRST_VALUE = "keras:Variable._initialize"
CONVERT_FOR_VARIABLE = "keras:Variable._convert_to_tensor"
GLOBAL_SEED_GENERATOR = "keras.src.random.seed_generator:global_seed_generator"
OPTIMIZER = "keras.src.optimizers.base_optimizer:BaseOptimizer"

OPERATION = "keras.src.ops.operation:Operation"
FUNCTION_INIT = "keras.src.ops.function:Function.__init__"
RUN_GRAPH = "keras.src.ops.function:Function._run_through_graph"
COMPUTE_OUTPUT_SPEC = "keras.src.backend:compute_output_spec"
LAYERS_DISTRIBUTIONS = "keras.src.layers.layer:distribution_lib"
DISTRIBUTE_TENSOR = f"{_BACKEND}.distribution_lib:distribute_tensor"
REMAT = "keras.src.backend.common.remat:remat"
ARGMAX = f"{_OPS}numpy.argmax"
EINSUM, MATMUL, REPEAT = (f"{_OPS}numpy.{name}" for name in ("einsum", "matmul", "repeat"))
ANY_AND_ALL = (f"{_OPS}numpy.any", f"{_OPS}numpy.all")
SOFTMAX = f"{_OPS}nn.softmax"
SPARSE_CROSSENTROPY = f"{_OPS}nn.sparse_categorical_crossentropy"
_WITH_ATTENTION = (
    "keras:ops.",
    "keras:ops.nn.",
    "keras.src.ops:",
    "keras.src.ops.nn:",
    f"{_OPS}nn.",
)
ATTENTION = tuple(f"{owner}dot_product_attention" for owner in _WITH_ATTENTION)

SAVE = (
    f"{_SAVING}save_model",
    f"{_SAVING}save_weights_only",
    "keras.src.legacy.saving.legacy_h5_format:save_model_to_hdf5",
)
LOAD_WEIGHTS = ("keras.src.saving.saving_api:load_weights", "keras:saving.load_weights")
MAY_BUFFER = f"{_SAVING}is_memory_sufficient"
SAVE_STATE, LOAD_STATE = f"{_SAVING}_save_state", f"{_SAVING}_load_state"
H5_SET, H5_OPEN = f"{_SAVING}H5IOStore.__setitem__", f"{_SAVING}H5IOStore._get_h5_file"
ORBAX_TARGET = "keras.src.saving.saving_api:build_orbax_abstract_pytree"
SERIALIZE_MODEL = f"{_SAVING}_serialize_model_as_json"
ORBAX_SAVE = "keras:callbacks.OrbaxCheckpoint._save_checkpoint"
_ARCHIVE = "SavedModelExportArchive" if IS_KERAS_3_15 else "BaseSavedModelExportArchive"
WRITE_EXPORT = f"keras.src.export.saved_model_export_archive:{_ARCHIVE}.write_out"
TRACK_FOR_EXPORT = WRITE_EXPORT.replace("write_out", "track")
PRINT = "keras.src.utils.io_utils:print_msg"
MAKE_FOLDER = "keras.src.utils.file_utils:makedirs"
