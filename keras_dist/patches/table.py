"""Every function that keras-dist wraps, and why. Of two rows for a target, the first is outside.

Unless its reason says otherwise, a row acts only under our distributions or in a manual region.
"""

import logging
import weakref
from typing import Any

import keras

from keras_dist.adapters import (
    argmax,
    attention,
    embeddings,
    heads,
    hub_models,
    logit_ops,
    lora_gradients,
    packed,
    quantized_heads,
)
from keras_dist.adapters.experts import blocks as experts
from keras_dist.adapters.quantization import layers as quantized
from keras_dist.backends import backend
from keras_dist.checkpoint import backups, lora, orbax, orbax_for_keras, quantized_loading, saving
from keras_dist.cluster import calls, feeds, lifetime, meetings, stopping
from keras_dist.compat import targets
from keras_dist.compat.patch import Patch
from keras_dist.core.types import Function
from keras_dist.model import allocation
from keras_dist.model.policy import policy_of
from keras_dist.ops.manual import collectives, interception  # noqa: F401  Models name its ops.
from keras_dist.patches import dispatcher
from keras_dist.runtime.trace import current_trace
from keras_dist.sharding.tensor_layout import distribute_tensor
from keras_dist.training import (
    adamw8bit,  # noqa: F401  Saved models name it.
    entry_points,
    generation,
    gradients,
    layer_calls,
    pipeline,
    stages,
    step_function,
)
from keras_dist.training.fused_loss import fusion
from keras_dist.training.microbatches import draws, losses
from keras_dist.training.remat import transform as remat

_LAYER, _VARIABLE, _MODEL = "keras:Layer", "keras:Variable", "keras:Model"
_CALLBACKS, _BACKUP = "keras:callbacks.CallbackList", "keras:callbacks.BackupAndRestore"
_OPERATORS = "add sub mul truediv floordiv mod pow matmul lt le gt ge and or xor".split()
_BACKUP_EVENTS = "on_epoch_begin on_train_batch_end on_epoch_end on_train_end".split()
_TENSOR, (_OWN_CASTS, _OWN_STOPS) = backend().traits.tensor_class, backend().traits.own_ops
_SCALINGS = "__mul__", "__rmul__", "__truediv__"
_ON_LOAD: dict[str, Any] = {"applies": quantized_loading.is_active}
_PROJECTIONS = ["keras:layers.Dense", "keras:layers.EinsumDense"]
# The subclass comes first, or it would inherit its parent's wrapper and be wrapped twice.
_QUANTIZED = [*_PROJECTIONS, "keras:layers.ReversibleEmbedding", "keras:layers.Embedding"]
_ON_LOGITS: dict[str, Any] = {"applies": logit_ops.is_noted}
_layer_classes: weakref.WeakSet[type] = weakref.WeakSet()


def install() -> None:
    """Applies the rows that are due. Other modules ask for this through `runtime.activation`."""
    if keras.config.is_nnx_enabled():
        raise ValueError("keras-dist does not support Keras's NNX mode. Unset KERAS_NNX_ENABLED.")
    dispatcher.install(PATCHES)


def _install_again(call: Function, layer: keras.Layer, /, *args: object, **kwargs: object) -> None:
    _layer_classes.add(type(layer))
    install()
    call(layer, *args, **kwargs)


def _install_first(call: Function, /, *args: object, **kwargs: object) -> object:
    install()
    return call(*args, **kwargs)


def _each(owner: str, *names: str) -> list[str]:
    return [f"{owner}.{name}" for name in names]


# fmt: off
PATCHES = [
    # The call of a layer, and inside its name scope and its casts, that of the operation
    Patch(f"{_LAYER}.__call__", interception.layer_call, "Runs a layer on a region's shards."),
    Patch(f"{_LAYER}.__call__", experts.call_bank, "Computes only the experts that were chosen.",
          applies=experts.is_running_bank),
    Patch(f"{_LAYER}.__call__", layer_calls.call_layer, "Runs a layer under its own distribution.",
          applies=lambda layer: policy_of(layer) or not layer.built),
    Patch(targets.CALL_OPERATION, pipeline.call_with_stages, "Runs a layer's blocks as stages.",
          applies=pipeline.has_stages),
    Patch(targets.CALL_OPERATION, heads.note_logits, "Notes how logits follow from a head.",
          applies=heads.applies),
    Patch(targets.CALL_OPERATION, remat.call_block, "Rematerializes a layer that the step chose.",
          applies=remat.is_block),
    Patch(targets.CALL_OPERATION, packed.keep_documents_apart,
          "Masks attention between packed documents, and restarts their positions.",
          applies=packed.is_packed_layer),
    Patch(targets.CALL_OPERATION, experts.call_block, "Checks one of KerasHub's blocks of experts.",
          applies=policy_of),
    Patch(targets.CALL_OPERATION, generation.shard_cache, "Shards the cache of `generate`.",
          applies=generation.keeps_a_cache),
    Patch(targets.CALL_OPERATION, attention.layer_call, "Reads the ops of an attention layer.",
          applies=policy_of),
    Patch(targets.CALL_OPERATION, layer_calls.lay_out_outputs, "Shards a layer's outputs.",
          applies=policy_of),
    Patch(f"{_LAYER}.stateless_call", interception.keep_locals_in, "Refuses a local result."),
    Patch(f"{_LAYER}.stateless_call", layer_calls.stateless_call,
          "JAX's trainer calls a model without `__call__`, which sets the distribution.",
          applies=policy_of),
    Patch(f"{_LAYER}.stateless_call", pipeline.call_with_stages, "Runs a model's blocks as stages.",
          applies=pipeline.has_stages),
    # Layers and ops
    Patch(f"{_LAYER}.__init__", _install_again, "Patches KerasHub even if it is imported later.",
          applies=lambda layer: type(layer) not in _layer_classes),
    Patch(f"{_LAYER}.__init__", layer_calls.init_layer, "A layer remembers its distribution."),
    Patch(f"{_LAYER}.add_loss", layer_calls.add_loss,
          "Keras drops a loss that has the address of one from an earlier trace, in any model."),
    Patch(targets.LAYERS_DISTRIBUTIONS, layer_calls.without_our_distributions,
          "Turns off Keras's own output rules, which take only a single tensor.", action="replace"),
    Patch(targets.DISTRIBUTE_TENSOR, lambda _: distribute_tensor,
          "Keras's TensorFlow backend lacks `distribute_tensor`.", action="add"),
    Patch(["keras:layers.Dense.call", "keras:layers.EinsumDense.call"], lora_gradients.project,
          "Keras takes LoRA's gradients through one as large as the frozen kernel."),
    Patch("keras:layers.ReversibleEmbedding.call", lora_gradients.project_to_words,
          "Keras takes a tied head's LoRA gradients through one as large as the table."),
    Patch("keras:layers.ReversibleEmbedding.quantized_call", quantized_heads.past_rounding,
          "Keras rounds a quantized head's input with no gradient, so nothing below would learn."),
    Patch("keras:layers.Embedding.call", embeddings.embed, "A lookup would all-gather the table."),
    Patch(targets.ARGMAX, argmax.argmax, "An argmax over sharded classes would all-gather them."),
    # Quantization
    Patch([f"{x}.quantize" for x in _QUANTIZED], quantized.quantize,
          "Keras would put each float weight on one device, even in a dry run.", applies=policy_of),
    Patch([f"{x}.quantized_call" for x in _PROJECTIONS], quantized.gather_quantized,
          "Weights travel between devices as integers.", applies=policy_of),
    Patch("keras:saving.get_registered_object", _install_first,
          "Patches a KerasHub that was imported later, before it loads a preset."),
    Patch(hub_models.preset_loaders, hub_models.keep_quantization,
          "KerasHub would build a quantized preset's model with floats.", optional=logging.DEBUG),
    Patch([f"{x}.quantized_build" for x in _QUANTIZED], quantized.with_own_policy,
          "Keras cannot save a layer that a map of dtype policies has quantized."),
    Patch(targets.UNPACK_INT4, quantized.shape_only, "A dry run must not unpack a weight."),
    Patch(f"{_LAYER}.add_weight", quantized_loading.add_weight,
          "A weight that will be quantized gets no float values.", **_ON_LOAD),
    Patch(targets.RUN_INITIALIZER, quantized_loading.run_initializer, "Skips such a weight."),
    Patch(f"{_VARIABLE}.assign", quantized_loading.refuse_floats,
          "Floats that are loaded twice would be rounded to integers.", **_ON_LOAD),
    Patch(f"{_MODEL}.compile_from_config", quantized_loading.without_slots,
          "A weight that will be quantized needs no slots.", **_ON_LOAD),
    Patch(f"{_MODEL}.get_state_tree", quantized_loading.refuse_state_tree,
          "It would initialize all float weights together.", **_ON_LOAD),
    Patch([*targets.FIT_AND_EVALUATE, *targets.PREDICT, *targets.SAVE, f"{_LAYER}.get_weights"],
          quantized_loading.finish_first, "Quantizes what has not been loaded.", **_ON_LOAD),
    Patch(lambda: hub_models.generating_classes("generate"), quantized_loading.finish_first,
          "Quantizes what has not been loaded.", **_ON_LOAD),
    # Variables
    Patch(f"{_VARIABLE}.__init__", allocation.init_variable, "Notes its layer and distribution."),
    Patch(targets.RUN_INITIALIZER, allocation.run_initializer, "Each device makes only its shard."),
    Patch(targets.SET_FIRST_VALUE, allocation.set_first_value, "Each device gets only its shard."),
    Patch(targets.CONVERT_FOR_VARIABLE, allocation.convert_for_variable,
          "Assigned host data would visit one device whole before it is sharded."),
    Patch(_each(_VARIABLE, "numpy", "__array__"), allocation.to_host,
          "Reads a sharded variable without its padding, and keeps no copy on the host."),
    Patch(targets.GLOBAL_SEED_GENERATOR, allocation.off_the_mesh,
          "The global seed outlives any distribution, so it must not lie on a mesh."),
    # Optimizers
    Patch(targets.APPLY + targets.STATELESS_APPLY, stages.hand_over,
          "Ends the gradient stage of a train step where the model calls its optimizer.",
          applies=lambda _: current_trace().receive_gradients),
    Patch(targets.APPLY, gradients.apply_gradients, "Shards gradients as their slots are sharded."),
    Patch(targets.ADD_SLOT, gradients.add_slot, "Links a new slot to its weight, for its layout."),
    Patch("keras:optimizers.Adafactor.build", gradients.build_factored,
          "Adafactor makes its row and column slots without naming their weight."),
    Patch(targets.EXCLUDE_FROM_DECAY, gradients.before_build_only,
          "Keras refuses to exclude weights from decay once we have built the slots early."),
    Patch(targets.FINALIZE_VALUES, gradients.finalize_values,
          "Ctrl-C must not leave only some weights replaced by their moving averages."),
    # Steps
    Patch(targets.MAKE_STEP, step_function.make_step_function, "Puts our step in Keras's place."),
    Patch(targets.FIT_AND_EVALUATE + targets.PREDICT, entry_points.under_own_distribution,
          "Prepares the model, and checks that all processes make the same call."),
    Patch(lambda: hub_models.generating_classes("generate"), generation.generate,
          "Prepares the model and its sampler's seeds, and generates under its distribution."),
    Patch(lambda: hub_models.generating_classes("make_generate_function"),
          generation.make_generate_function, "Puts our step in the place of KerasHub's."),
    Patch(targets.SYMBOLIC_BUILD, entry_points.uninterrupted_build,
          "Ctrl-C must not leave an optimizer half built."),
    Patch(f"{_CALLBACKS}.on_train_begin", entry_points.begin_training,
          "Warns of LoRA adapters that cannot learn, after any backup has been restored."),
    *backend().patches,
    # Attention
    Patch(targets.ATTENTION, attention.dot_product_attention, "Attends on shards, and in tiles."),
    Patch(targets.SOFTMAX, attention.softmax, "Finds attention scores that a layer forms itself."),
    Patch(targets.EINSUM, attention.einsum, "Replaces an einsum of attention weights and values."),
    Patch(targets.MATMUL, attention.matmul, "Replaces a matmul of attention weights and values."),
    Patch(targets.ANY_AND_ALL, attention.any_or_all, "Reduces a long attention mask in tiles."),
    Patch(targets.REPEAT, attention.repeat, "Keeps copies of grouped keys from being sent."),
    Patch(hub_models.device_probes, attention.answer_probe,
          "KerasHub picks its attention by the process's devices, which in a dry run are CPUs.",
          when=lambda: backend().kernels),
    # Rematerialization and the fused loss
    Patch(targets.RUN_GRAPH, remat.run_graph, "Rematerializes stretches of a Functional model."),
    Patch(targets.REMAT, remat.keras_remat, "`keras.remat` loses masks, state updates and losses."),
    Patch("keras:DTypePolicy.convert_input", heads.note_cast, "Follows logits into a layer.",
          applies=heads.applies),
    Patch([*targets.CAST_AND_SCALE, *_OWN_CASTS, *_each(_TENSOR, *_SCALINGS)],
          logit_ops.elementwise, "Follows logits through a cast or a temperature.", **_ON_LOGITS),
    Patch([targets.STOP_GRADIENT, *_OWN_STOPS], logit_ops.stop_gradient,
          "Follows the logits of a frozen model.", **_ON_LOGITS),
    Patch(f"{_TENSOR}.__getitem__", logit_ops.index, "Follows a slice of logits.", **_ON_LOGITS),
    Patch(targets.RESHAPE, logit_ops.reshape, "Follows logits through a reshape.", **_ON_LOGITS),
    Patch(targets.SPLIT, logit_ops.split, "Follows the parts of split logits.", **_ON_LOGITS),
    Patch("keras:Loss.__call__", losses.number_loss, "Tells a microbatch's losses apart.",
          applies=lambda _: current_trace().microbatch),
    Patch(targets.REDUCE_LOSS, losses.rescale, "Reduces a loss over all microbatches of a batch.",
          applies=lambda _: current_trace().microbatch),
    Patch(f"{_MODEL}.compute_metrics", losses.leave_metrics_alone,
          "A loss that serves as a metric must not be rescaled for a microbatch.",
          applies=lambda _: current_trace().microbatch),
    Patch(targets.SCALE_LOSS, losses.weigh, "Gives float8 layers the whole batch's gradients.",
          applies=lambda _: current_trace().microbatch),
    Patch(targets.DRAWS, draws.draw, "A microbatch gets its rows of the whole batch's noise."),
    Patch("keras:random.SeedGenerator.next", draws.next_seed,
          "Microbatches start from equal seeds, and must not repeat each other's noise.",
          applies=lambda _: current_trace().microbatch),
    Patch(f"{_MODEL}.compute_loss", fusion.compute_loss, "Finds the metrics that read the logits."),
    Patch("keras:Loss.__call__", fusion.call_loss, "Computes the loss and those metrics in tiles."),
    Patch("keras:metrics.MeanMetricWrapper.update_state", fusion.update_metric,
          "Gives a metric the values that the fused loss has computed for it."),
    # Files
    Patch(_each(_MODEL, "save", "save_weights", "load_weights"), entry_points.with_current_slots,
          "Drops slots that were built early for weights that are no longer trainable."),
    Patch(targets.SAVE, saving.save, "One process writes a model's file, atomically."),
    Patch(lambda: hub_models.model_methods("save_lora_weights"), saving.save_file,
          "One process writes KerasHub's file of adapters, atomically."),
    Patch(lambda: hub_models.model_methods("save_to_preset", "export_to_transformers"),
          saving.save_into_folder, "One process writes KerasHub's folders, atomically."),
    Patch(f"{_MODEL}.export", saving.export, "One process writes an export, atomically."),
    Patch(targets.WRITE_EXPORT, saving.write_archive, "One process writes an archive, atomically."),
    Patch([f"{_MODEL}.export", targets.WRITE_EXPORT], entry_points.for_export,
          "An exported model must run without the mesh."),
    Patch(targets.TRACK_FOR_EXPORT, saving.track, "Finds the model that an `ExportArchive` holds."),
    Patch(targets.PRINT, saving.print_final_path, "Keras would print a save's staging folder.",
          optional=logging.DEBUG),
    Patch(targets.MAY_BUFFER, saving.may_buffer, "Keras would hold a whole file in host memory."),
    Patch(targets.H5_SET, lora.note_stored, "Finds the weights that Keras merges or leaves out."),
    Patch(targets.H5_SET, saving.store_in_h5, "All processes gather a weight, and one stores it."),
    Patch(targets.H5_OPEN, saving.open_h5, "HDF5 may crash the process on a full disk."),
    Patch(targets.LOAD_WEIGHTS, saving.load, "Checks a whole file before any weight changes."),
    Patch(f"{_VARIABLE}.assign", saving.check_shape, "Assigns nothing while a file is checked."),
    Patch(targets.SAVE_STATE, lora.save_state, "A backup keeps LoRA's adapters unmerged."),
    Patch(targets.LOAD_STATE, lora.load_state, "Restores unmerged adapters, which Keras zeroes."),
    Patch(f"{_MODEL}.get_state_tree", orbax.get_state_tree, "Keras drops weights of equal paths."),
    Patch(f"{_MODEL}.set_state_tree", orbax.set_state_tree, "Automatic names differ between runs."),
    Patch(targets.ORBAX_TARGET, orbax.what_to_read, "Checks a checkpoint, and reads it by shards."),
    Patch(targets.ORBAX_SAVE, orbax.save_once, "Orbax may not know of the other processes."),
    Patch(targets.SERIALIZE_MODEL, orbax_for_keras.serialize,
          "Keras's `load_model` must rebuild the paths that an Orbax checkpoint has."),
    Patch("keras:callbacks.OrbaxCheckpoint.on_train_end", orbax_for_keras.end_training,
          "Waits for our last step of each save that runs in the background."),
    Patch(f"{_BACKUP}.on_train_begin", backups.begin, "Restores seeds, metrics and the data too."),
    Patch(_each(_BACKUP, *_BACKUP_EVENTS), backups.forward,
          "Backs up seeds, metrics and the place in the data too, and also on SIGTERM."),
    # Several processes
    Patch(targets.MAKE_ADAPTER, feeds.get_adapter, "Each process reads only its own rows."),
    Patch(targets.ENUMERATE_STEPS, feeds.enumerate_steps, "A backup resumes inside an epoch."),
    Patch(targets.PRINT, calls.print_once, "Only one process prints.", optional=logging.DEBUG),
    Patch(f"{_CALLBACKS}.__init__", calls.init_callback_list, "Only the first process keeps logs."),
    Patch(targets.MAKE_FOLDER, calls.make_folder, "Another process may make the folder first.",
          optional=logging.DEBUG),
    Patch(_each(_CALLBACKS, *stopping.FLAG_READ_AFTER), stopping.agree_on_stop,
          "If a callback stops one process, all stop at the same step."),
    Patch("sys:exit", lifetime.note_exit, "An exit with a failure must end the other processes.",
          when=lambda: meetings.state.is_joined),
    Patch("sys:excepthook", lifetime.note_error, "An uncaught error must end the other processes.",
          when=lambda: meetings.state.is_joined),
    # Manual regions
    Patch(targets.SYMBOLIC_CALL, interception.symbolic_call, "Runs an op on a region's shards."),
    Patch(_each(_VARIABLE, *(f"__{name}__" for name in _OPERATORS)), interception.variable_operator,
          "Leaves the arithmetic of a variable and a local tensor to that tensor."),
    Patch(targets.COMPUTE_OUTPUT_SPEC, interception.compute_output_spec,
          "Refuses a layer that returns a local tensor while it is built."),
    Patch(targets.FUNCTION_INIT, interception.function_init,
          "Refuses a Functional model whose output is a local tensor."),
    Patch("keras:random.SeedGenerator.next", interception.next_seed,
          "Devices with different shards must draw different random numbers."),
]
# fmt: on
