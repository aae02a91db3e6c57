"""Every function that keras-dist wraps, and why. Of two rows for a target, the later is outside.

The wrappers act only on models under one of our distributions, or on tensors of a manual region.
"""

from keras_dist.backends import backend
from keras_dist.checkpoint import backups, lora, orbax, orbax_for_keras, saving
from keras_dist.cluster import calls, feeds, lifetime, meetings, stopping
from keras_dist.compat import targets
from keras_dist.compat.patching import Patch
from keras_dist.model import allocation
from keras_dist.parallel import argmax, lookup, lora_gradients, quantized_heads
from keras_dist.parallel.attention import layers as attention
from keras_dist.parallel.experts import blocks as experts
from keras_dist.parallel.fused_loss import fusion
from keras_dist.parallel.manual import collectives, interception  # noqa: F401  Models name its ops.
from keras_dist.parallel.remat import recompute, transform
from keras_dist.patches import keras_hub
from keras_dist.sharding.tensor_layout import distribute_tensor
from keras_dist.training import entry_points, gradients, layer_calls, step

_LAYER, _VARIABLE, _MODEL = "keras:Layer", "keras:Variable", "keras:Model"
_CALLBACKS, _BACKUP = "keras:callbacks.CallbackList", "keras:callbacks.BackupAndRestore"
_OPTIMIZER, _TRAINER = targets.OPTIMIZER, targets.TRAINER
_OPERATORS = "add sub mul truediv floordiv mod pow matmul lt le gt ge and or xor".split()
_BACKUP_EVENTS = "on_epoch_begin on_train_batch_end on_epoch_end on_train_end".split()


def _each(owner: str, *names: str) -> list[str]:
    return [f"{owner}.{name}" for name in names]


def _has_kernels() -> bool:
    return backend().kernels is not None


def _is_joined() -> bool:
    return meetings.state.is_joined


# fmt: off
PATCHES = [
    # Variables
    Patch(f"{_VARIABLE}.__init__", allocation.init_variable, "Notes its layer and distribution."),
    Patch(targets.RUN_INITIALIZER, allocation.run_initializer, "Each device makes only its shard."),
    Patch(targets.SET_FIRST_VALUE, allocation.set_first_value, "Each device gets only its shard."),
    Patch(targets.CONVERT_FOR_VARIABLE, allocation.convert_for_variable, "So too when loading."),
    Patch(f"{_VARIABLE}.assign", allocation.assign, "A file is checked before a weight changes."),
    Patch(_each(_VARIABLE, "numpy", "__array__"), allocation.to_host, "Keeps no host copy."),
    Patch(targets.GLOBAL_SEED_GENERATOR, allocation.off_the_mesh, "It belongs to no mesh."),
    # Optimizers
    Patch(f"{_OPTIMIZER}.add_variable_from_reference", gradients.add_slot, "Links slot to weight."),
    Patch(f"{_OPTIMIZER}.exclude_from_weight_decay", gradients.before_build_only,
          "Keras refuses it once we have made the slots early."),
    Patch("keras:optimizers.Adafactor.build", gradients.build_factored, "Links its slots."),
    Patch([f"{_OPTIMIZER}.apply", "keras:optimizers.LossScaleOptimizer.apply"],
          gradients.apply_gradients, "Gradients are sharded as their slots are."),
    Patch(f"{_OPTIMIZER}.finalize_variable_values", gradients.finalize_values, "Defers Ctrl-C."),
    # Layers and ops
    Patch(f"{_LAYER}.__init__", layer_calls.init_layer, "A layer remembers its distribution."),
    Patch(f"{_LAYER}.__init__", keras_hub.patch_new_classes, "KerasHub may be imported late."),
    Patch(f"{_LAYER}.__call__", layer_calls.call_layer, "It runs under that distribution."),
    Patch(f"{_LAYER}.stateless_call", layer_calls.stateless_call, "This bypasses `__call__`."),
    Patch(f"{targets.OPERATION}.__call__", layer_calls.lay_out_outputs, "Shards activations."),
    Patch(targets.LAYERS_DISTRIBUTIONS, layer_calls.without_our_distributions,
          "Keras's own step for output rules takes only a single tensor.", action="replace"),
    Patch(targets.DISTRIBUTE_TENSOR, lambda _: distribute_tensor,
          "Not every backend of Keras has it.", action="add"),
    Patch(targets.REMAT, recompute.keras_remat, "Keras's loses settings, updates and losses."),
    Patch(["keras:layers.Dense.call", "keras:layers.EinsumDense.call"], lora_gradients.project,
          "Keras takes LoRA's gradients through one as large as the frozen kernel."),
    Patch("keras:layers.ReversibleEmbedding.call", lora_gradients.project_to_words, "The same."),
    Patch("keras:layers.ReversibleEmbedding.quantized_call", quantized_heads.past_rounding,
          "Keras rounds its input with no gradient, so nothing below it would learn."),
    Patch("keras:layers.Embedding.call", lookup.embed, "A partitioner would all-gather the table."),
    Patch(targets.ARGMAX, argmax.argmax, "A partitioner would all-gather the logits."),
    # Attention
    Patch(targets.ATTENTION, attention.dot_product_attention, "Runs on shards, and in tiles."),
    Patch(f"{targets.OPERATION}.__call__", attention.layer_call, "Reads an attention layer's ops."),
    Patch(targets.SOFTMAX, attention.softmax, "Finds scores that a layer has formed itself."),
    Patch(targets.EINSUM, attention.einsum, "Computes their product with the values in tiles."),
    Patch(targets.MATMUL, attention.matmul, "The same."),
    Patch(targets.ANY_AND_ALL, attention.any_or_all, "Reduces a mask in tiles."),
    Patch(targets.REPEAT, attention.repeat, "Grouped heads are gathered before they are repeated."),
    Patch(keras_hub.device_probes, attention.answer_probe, "The mesh answers.", _has_kernels),
    # Experts
    Patch(f"{targets.OPERATION}.__call__", experts.call_block, "Finds KerasHub's blocks of them."),
    Patch(f"{_LAYER}.__call__", experts.call_bank, "Each would be computed on every token."),
    # Rematerialization and the fused loss
    Patch(f"{targets.OPERATION}.__call__", transform.call_block, "Rematerializes a layer."),
    Patch(targets.RUN_GRAPH, transform.run_graph, "And a stretch of a Functional model."),
    Patch(f"{targets.OPERATION}.__call__", fusion.note_logits, "Notes where logits come from."),
    Patch("keras:DTypePolicy.convert_input", fusion.note_cast, "Follows them through a cast."),
    Patch(f"{_MODEL}.compute_loss", fusion.compute_loss, "Finds the metrics that read them."),
    Patch("keras:Loss.__call__", fusion.call_loss, "Computes the loss and metrics in tiles."),
    Patch("keras:metrics.MeanMetricWrapper.update_state", fusion.update_metric, "Uses the result."),
    # Steps
    *backend().patches,
    Patch(_each(_TRAINER, "make_train_function", "make_test_function", "make_predict_function"),
          step.make_step, "The step function is a `Step`."),
    Patch(_each(_TRAINER, *entry_points.STEPPING_METHODS), entry_points.under_own_distribution,
          "Prepares the model, and checks that all processes make the same call."),
    Patch(lambda: keras_hub.generating_classes("generate"), entry_points.generate,
          "Prepares the model and its sampler's seeds, and runs it under its distribution."),
    Patch(lambda: keras_hub.generating_classes("make_generate_function"),
          entry_points.make_generate_function, "Gives `generate` the compiler's options."),
    Patch(targets.SYMBOLIC_BUILD, entry_points.uninterrupted_build, "Defers Ctrl-C."),
    Patch(f"{_CALLBACKS}.on_train_begin", entry_points.begin_training, "Finds dead LoRA adapters."),
    # Several processes
    Patch(targets.MAKE_ADAPTER, feeds.get_adapter, "Each process reads only its own rows."),
    Patch(targets.ENUMERATE_STEPS, feeds.enumerate_steps, "A backup resumes inside an epoch."),
    Patch(targets.PRINT, calls.print_once, "One process prints."),
    Patch(f"{_CALLBACKS}.__init__", calls.init_callback_list, "One process writes logs."),
    Patch(targets.MAKE_FOLDER, calls.make_folder, "Another process may make it first."),
    Patch(_each(_CALLBACKS, *stopping.FLAG_READ_AFTER), stopping.agree_on_stop, "All stop alike."),
    Patch("sys:exit", lifetime.note_exit, "A failure must end the other processes.", _is_joined),
    Patch("sys:excepthook", lifetime.note_error, "So must an error.", _is_joined),
    # Files
    Patch(_each(_MODEL, "save", "save_weights", "load_weights"), entry_points.with_current_slots,
          "Slots that were made early may be for other weights."),
    Patch([f"{_MODEL}.export", targets.WRITE_EXPORT], entry_points.for_export, "Leaves the mesh."),
    Patch(targets.SAVE, saving.save, "One process writes, atomically."),
    Patch(lambda: keras_hub.model_methods("save_lora_weights"), saving.save_file, "The same."),
    Patch(lambda: keras_hub.model_methods("save_to_preset", "export_to_transformers"),
          saving.save_into_folder, "The same."),
    Patch(f"{_MODEL}.export", saving.export, "The same."),
    Patch(targets.WRITE_EXPORT, saving.write_archive, "The same."),
    Patch(targets.TRACK_FOR_EXPORT, saving.track, "Finds the model of such an archive."),
    Patch(targets.PRINT, saving.print_final_path, "It would name the staging folder."),
    Patch(targets.MAY_BUFFER, saving.may_buffer, "The file must not be held in memory."),
    Patch(targets.H5_SET, saving.store_in_h5, "The other processes only take part in gathers."),
    Patch(targets.H5_OPEN, saving.open_h5, "HDF5 may crash the process on a full disk."),
    Patch(targets.LOAD_WEIGHTS, saving.load, "A damaged file must change nothing."),
    Patch(targets.H5_SET, lora.note_stored, "Finds the weights that Keras merges or leaves out."),
    Patch(targets.SAVE_STATE, lora.save_state, "A backup keeps LoRA's adapters."),
    Patch(targets.LOAD_STATE, lora.load_state, "It restores them."),
    Patch(f"{_MODEL}.get_state_tree", orbax.get_state_tree, "Keras drops repeated paths."),
    Patch(f"{_MODEL}.set_state_tree", orbax.set_state_tree, "Automatic names may differ."),
    Patch(targets.ORBAX_TARGET, orbax.what_to_read, "Checks the fit, and reads shards in place."),
    Patch(targets.ORBAX_SAVE, orbax.save_once, "Orbax may not know of the other processes."),
    Patch(targets.SERIALIZE_MODEL, orbax_for_keras.serialize, "`load_model` must find the paths."),
    Patch("keras:callbacks.OrbaxCheckpoint.on_train_end", orbax_for_keras.end_training,
          "A save in the background has a last step of ours."),
    Patch(f"{_BACKUP}.on_train_begin", backups.begin, "Restores seeds, metrics and the data too."),
    Patch(_each(_BACKUP, *_BACKUP_EVENTS), backups.forward, "Saves them, also on SIGTERM."),
    # Manual regions
    Patch(f"{targets.OPERATION}.symbolic_call", interception.symbolic_call, "Runs ops on shards."),
    Patch(f"{_LAYER}.__call__", interception.layer_call, "Runs layers on shards."),
    Patch(_each(_VARIABLE, *(f"__{name}__" for name in _OPERATORS)), interception.variable_operator,
          "Leaves an op with a local tensor to that tensor."),
    Patch(f"{_LAYER}.stateless_call", interception.stateless_call, "No local tensor may escape."),
    Patch(targets.COMPUTE_OUTPUT_SPEC, interception.compute_output_spec, "Nor while building."),
    Patch(targets.FUNCTION_INIT, interception.function_init, "Nor from a Functional model."),
    Patch("keras:random.SeedGenerator.next", interception.next_seed, "Shards draw differently."),
]
# fmt: on
