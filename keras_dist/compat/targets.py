"""The private functions of Keras that the patch table wraps, as "module:attribute(parameters)".

The parameters are the first ones, which the interceptor relies on. Installing checks them.
"""

import keras

from keras_dist.compat.lookup import IS_KERAS_3_15, name_in
from keras_dist.compat.trainer import trainer_module

_BACKEND = f"keras.src.backend.{keras.backend.backend()}"
_OPS = "keras.src.backend:" if IS_KERAS_3_15 else "keras.src.backend:ops."
_SAVING = "keras.src.saving.saving_lib:"
_TRAINER_CLASS = name_in(trainer_module(), "JAXTrainer", "TensorFlowTrainer", "Trainer")

TRAINER = f"{_BACKEND}.trainer:{_TRAINER_CLASS}"
MAKE_STEP = [f"{TRAINER}.make_{x}_function(self, force)" for x in ("train", "test", "predict")]
PREDICT = [f"{TRAINER}.predict(self, x)", f"{TRAINER}.predict_on_batch(self, x)"]
FIT_AND_EVALUATE = [
    f"{TRAINER}.{name}(self, x, y)"
    for name in ("fit", "evaluate", "train_on_batch", "test_on_batch")
]
COMPILE = f"keras.src.trainers.trainer:{'' if IS_KERAS_3_15 else 'Base'}Trainer.compile(self)"
SYMBOLIC_BUILD = f"{TRAINER}._symbolic_build(self)"
READ_JAX_STATE = f"{TRAINER}._get_jax_state(self, trainable_variables)"
SYNC_JAX_STATE = f"{TRAINER}.{'jax_state_sync' if IS_KERAS_3_15 else 'state_sync'}(self)"
_PLACER = "_distribute_data" if IS_KERAS_3_15 else "_data_to_jax_arrays_on_devices"
PLACE_JAX_BATCH = f"{_BACKEND}.trainer:{_PLACER}(data, layouts)"
MAKE_ADAPTER = "keras.src.trainers.data_adapters:get_data_adapter(x, y, sample_weight)"
ENUMERATE_STEPS = "keras.src.trainers.epoch_iterator:EpochIterator._enumerate_iterator(self)"

RUN_INITIALIZER = "keras:Variable._initialize_with_initializer(self, initializer)"
SET_FIRST_VALUE = "keras:Variable._initialize(self, value)"
CONVERT_FOR_VARIABLE = "keras:Variable._convert_to_tensor(self, value, dtype)"
UNPACK_INT4 = "keras.src.quantizers:unpack_int4(packed, orig_len, axis)"
GLOBAL_SEED_GENERATOR = "keras.src.random.seed_generator:global_seed_generator()"
DRAWS = [f"{_BACKEND}.random:{name}(shape)" for name in ("uniform", "normal", "truncated_normal")]
DRAWS += [f"{_BACKEND}.random:dropout(inputs, rate, noise_shape, seed)"]
_OPTIMIZER = "keras.src.optimizers.base_optimizer:BaseOptimizer"
ADD_SLOT = f"{_OPTIMIZER}.add_variable_from_reference(self, reference_variable, name)"
EXCLUDE_FROM_DECAY = f"{_OPTIMIZER}.exclude_from_weight_decay(self)"
FINALIZE_VALUES = f"{_OPTIMIZER}.finalize_variable_values(self, var_list)"
_APPLYING = _OPTIMIZER, "keras:optimizers.LossScaleOptimizer"
APPLY = [f"{owner}.apply(self, grads, trainable_variables)" for owner in _APPLYING]
SCALE_LOSS = [f"{owner}.scale_loss(self, loss)" for owner in _APPLYING]
STATELESS_APPLY = [f"{x}.stateless_apply(self, optimizer_variables, grads)" for x in _APPLYING]

CALL_OPERATION = "keras.src.ops.operation:Operation.__call__(self)"
SYMBOLIC_CALL = "keras.src.ops.operation:Operation.symbolic_call(self)"
FUNCTION_INIT = "keras.src.ops.function:Function.__init__(self, inputs, outputs)"
RUN_GRAPH = (
    "keras.src.ops.function:Function._run_through_graph(self, inputs, operation_fn, call_fn)"
)
COMPUTE_OUTPUT_SPEC = "keras.src.backend:compute_output_spec(fn)"
LAYERS_DISTRIBUTIONS = "keras.src.layers.layer:distribution_lib"
DISTRIBUTE_TENSOR = f"{_BACKEND}.distribution_lib:distribute_tensor"
REMAT = "keras.src.backend.common.remat:remat(f)"
ARGMAX = f"{_OPS}numpy.argmax(x, axis, keepdims)"
EINSUM, MATMUL = f"{_OPS}numpy.einsum(subscripts)", f"{_OPS}numpy.matmul(x1, x2)"
REPEAT, SOFTMAX = f"{_OPS}numpy.repeat(x, repeats, axis)", f"{_OPS}nn.softmax(x, axis)"
ANY_AND_ALL = [f"{_OPS}numpy.{name}(x, axis, keepdims)" for name in ("any", "all")]
SPARSE_CROSSENTROPY = f"{_OPS}nn.sparse_categorical_crossentropy(target, output, from_logits, axis)"
CAST_AND_SCALE = [f"{_OPS}core.{name}(x, dtype)" for name in ("cast", "convert_to_tensor")]
CAST_AND_SCALE += [f"{_OPS}numpy.{name}(x1, x2)" for name in ("multiply", "divide", "true_divide")]
STOP_GRADIENT, RESHAPE = f"{_OPS}core.stop_gradient(variable)", f"{_OPS}numpy.reshape(x, newshape)"
SPLIT = f"{_OPS}numpy.split(x, indices_or_sections, axis)"
REDUCE_LOSS = "keras.src.losses.loss:reduce_weighted_values(values, sample_weight, mask, reduction)"
ATTENTION = [
    f"{owner}dot_product_attention(query, key, value, bias, mask, scale, is_causal, "
    "flash_attention, attn_logits_soft_cap)"
    for owner in f"keras:ops. keras:ops.nn. keras.src.ops: keras.src.ops.nn: {_OPS}nn.".split()
]

SAVE = [
    f"{_SAVING}save_model(model, filepath)",
    f"{_SAVING}save_weights_only(model, filepath)",
    "keras.src.legacy.saving.legacy_h5_format:save_model_to_hdf5(model, filepath)",
]
_SAVING_API = "keras.src.saving.saving_api:"
LOAD_WEIGHTS = [f"{x}load_weights(model, filepath)" for x in (_SAVING_API, "keras:saving.")]
MAY_BUFFER = f"{_SAVING}is_memory_sufficient(model)"
SAVE_STATE, LOAD_STATE = (
    f"{_SAVING}_{verb}_state(saveable, weights_store, assets_store, inner_path)"
    for verb in ("save", "load")
)
H5_SET = f"{_SAVING}H5IOStore.__setitem__(self, key, value)"
H5_OPEN = f"{_SAVING}H5IOStore._get_h5_file(self, path_or_io, mode)"
ORBAX_TARGET = f"{_SAVING_API}build_orbax_abstract_pytree(checkpoint_path, ref_state)"
SERIALIZE_MODEL = f"{_SAVING}_serialize_model_as_json(model)"
ORBAX_SAVE = "keras:callbacks.OrbaxCheckpoint._save_checkpoint(self, step, logs)"
_ARCHIVE = f"keras.src.export.saved_model_export_archive:{'' if IS_KERAS_3_15 else 'Base'}"
WRITE_EXPORT = f"{_ARCHIVE}SavedModelExportArchive.write_out(self, filepath)"
TRACK_FOR_EXPORT = f"{_ARCHIVE}SavedModelExportArchive.track(self, resource)"
PRINT = "keras.src.utils.io_utils:print_msg(message, line_break)"
MAKE_FOLDER = "keras.src.utils.file_utils:makedirs(path)"
