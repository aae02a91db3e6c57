"""TensorFlow's rows of the table of patches."""

import logging

from keras_dist.backends.tensorflow import dispatch, products, trainer, variables
from keras_dist.compat import targets
from keras_dist.compat.patching import Patch

_PYTHON = "tensorflow.python"
_ATOMIC = f"{_PYTHON}.eager.polymorphic_function.atomic_function:AtomicFunction"
_CONCRETE = f"{_PYTHON}.eager.polymorphic_function.concrete_function:ConcreteFunction"
_CONSTANT = f"{_PYTHON}.framework.constant_op:convert_to_eager_tensor"
_PIPELINE = f"{_PYTHON}.data.ops.structured_function:StructuredFunctionWrapper.__init__"
_ITERATOR = f"{_PYTHON}.data.ops.iterator_ops:OwnedIterator._create_iterator"

_DISPATCH = [
    (f"{_PYTHON}.pywrap_tfe:TFE_Py_FastPathExecute", dispatch.fast_path, "It skips `execute`."),
    (f"{_PYTHON}.eager.execute:execute", dispatch.execute, "Eager ops go to our partitioner."),
    (f"{_ATOMIC}.call_flat", dispatch.call_flat, "So do functions."),
    (f"{_CONCRETE}._call_flat", dispatch.call_traced, "Captured weights may have moved."),
    (f"{_PYTHON}.framework.ops:_EagerTensorBase._numpy", dispatch.numpy, "Joins the shards."),
    (f"{_PYTHON}.eager.context:Context.device", dispatch.device_scope, "DTensor would take over."),
]
_HOLDING_CTRL_C = [
    (_CONSTANT, "A Ctrl-C while it hashes the value aborts the process."),
    (_PIPELINE, "A Ctrl-C while it traces may leave TensorFlow in graph mode."),
]
PATCHES = [
    *(Patch(*row, action="replace") for row in _DISPATCH),
    *(
        Patch(target, dispatch.uninterrupted, reason, action="replace", optional=logging.DEBUG)
        for target, reason in _HOLDING_CTRL_C
    ),
    Patch(_ITERATOR, variables.check_pipeline, "It would read weights that have since moved."),
    Patch(targets.MATMUL, products.matmul, "Keras merges the rows and the tokens, both split."),
    # On the base class, since Keras restores no optimizer for a class with its own `compile`.
    Patch(targets.COMPILE, trainer.note_jit_compile, "Keras forgets if XLA was asked for."),
]
