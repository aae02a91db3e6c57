"""TensorFlow's rows of the patch table."""

from logging import DEBUG

from keras_dist.backends.tensorflow import dispatch, draws, products, traces, trainer, variables
from keras_dist.compat import targets
from keras_dist.compat.patch import Patch
from keras_dist.runtime.trace import current_trace

_PYTHON = "tensorflow.python"
_FUNCTIONS, _DATA = f"{_PYTHON}.eager.polymorphic_function", f"{_PYTHON}.data.ops"
_RANDOM = f"{_PYTHON}.ops.gen_stateless_random_ops_v2"

# fmt: off
PATCHES = [
    Patch(f"{_PYTHON}.pywrap_tfe:TFE_Py_FastPathExecute", dispatch.fast_path,
          "The fast path would take an eager op on our tensors past `execute`."),
    Patch(f"{_PYTHON}.eager.execute:execute(op_name, num_outputs, inputs, attrs, ctx, name)",
          dispatch.execute, "Sends eager ops on our tensors to our partitioner."),
    Patch(f"{_FUNCTIONS}.atomic_function:AtomicFunction.call_flat(self)", dispatch.call_flat,
          "Sends traced functions of our tensors to our partitioner."),
    Patch(f"{_FUNCTIONS}.concrete_function:ConcreteFunction._call_flat(self, tensor_inputs, "
          "captured_inputs)", dispatch.call_traced, "A trace's captured weights may have moved."),
    Patch(f"{_PYTHON}.framework.ops:_EagerTensorBase._numpy(self)", dispatch.numpy,
          "Joins the shards of a tensor that is read on the host."),
    Patch(f"{_PYTHON}.eager.context:Context.device(self, name)", dispatch.device_scope,
          "Placing an op beside one of our tensors would hand it to DTensor's own partitioner."),
    Patch(f"{_PYTHON}.framework.constant_op:convert_to_eager_tensor(value)", dispatch.uninterrupted,
          "Ctrl-C while a constant is hashed aborts Python.", action="replace", optional=DEBUG),
    Patch(f"{_DATA}.structured_function:StructuredFunctionWrapper.__init__(self)",
          dispatch.uninterrupted, "Ctrl-C while a dataset is traced may leave graph mode on.",
          action="replace", optional=DEBUG),
    Patch(f"{_DATA}.iterator_ops:OwnedIterator._create_iterator(self, dataset)",
          variables.check_pipeline, "Refuses a dataset that reads weights which have since moved."),
    Patch([f"{_RANDOM}:{name}(shape, key, counter)" for name in draws.OPS],
          draws.skip_rows, "A microbatch draws its own rows of the whole batch's numbers."),
    Patch("tensorflow:GradientTape.gradient", traces.gradient,
          "A step in microbatches that clips its gradients must get the whole batch's.",
          applies=lambda _: current_trace().derivatives),
    Patch(targets.MATMUL, products.matmul, "Keras merges rows and tokens, which are both sharded."),
    # On the base class, since Keras restores no optimizer for a class with its own `compile`.
    Patch(targets.COMPILE, trainer.note_jit_compile, "Keras forgets if the user asked for XLA."),
]
# fmt: on
