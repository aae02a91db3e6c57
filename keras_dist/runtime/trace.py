"""The context that all interceptors share while a model's code is traced or run.

Keras's code lies between any two of our patches and passes nothing of ours along. So an outer patch
puts here what the inner ones need, for the length of a `with` block and in its own thread.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from keras_dist.core.types import Function, Nested, Tensor
from keras_dist.runtime.scoped import Scoped


class Trace(NamedTuple):
    """The options and state of the current trace. An `Any` field names its type's module."""

    is_export: bool = False
    """Whether layers ignore their distribution, because the result must run without a mesh."""
    marks_outputs: bool = False
    """Whether layers' outputs are marked for the planner instead of given a layout."""
    labels_ops: bool = False
    """Whether each op gets its layer's path, so that a message can name that layer."""
    allows_uneven_shards: bool = False
    """Whether JAX may shard unevenly. Results must then be resharded, as JAX refuses it there."""
    batch: Nested = None
    """The concrete batch, if the trace has dynamic sizes but is only used for these shapes."""
    may_be_long: bool | None = None
    """Whether a dynamic size may be a long sequence. None if the step cannot be traced again."""
    size_errors: list[Exception] | None = None
    """Collects each `UnknownSizeError`, since Keras wraps errors and so hides their type."""
    jit: Function | None = None
    """Stands in for `jax.jit` while KerasHub makes the function of `generate`."""
    generation: Any = None
    """The call of a language model's `generate` that is under way (`training.generation`)."""
    gpu: Any = None
    """The GPU that JAX should check for cuDNN support (`backends.jax.gpus`)."""
    shard: Any = None
    """Set while code runs on one device's shards in a manual region (`ops.manual`)."""
    exchanged_axes: set[str] | None = None
    """Collects the axes of a region's collectives, where JAX does not track what varies."""
    attention: Any = None
    """The call of a registered attention layer that is under way (`adapters.attention`)."""
    experts: Any = None
    """The block of experts that is being called, and its registry entry (`adapters.experts`)."""
    fused_loss: Any = None
    """The state of the step's fused loss (`training.fused_loss`)."""
    remat: Any = None
    """The blocks that the step rematerializes (`training.remat`)."""
    is_in_block: bool = False
    """Whether a rematerialized block is running, inside which nothing is rematerialized again."""
    documents: Any = None
    """Where each token of a packed batch stands (`adapters.packed`)."""
    microbatch: Any = None
    """The microbatch that is being computed (`training.microbatches`)."""
    derivatives: Any = None
    """Follows the differentiations of a microbatch's own `train_step` (`training.microbatches`)."""
    replica_axes: tuple[str, ...] | None = None
    """The axes along which microbatches keep separate gradients, while a step is planned."""
    first_row: Tensor = None
    """The row of a taller draw from which TensorFlow's random ops start."""
    pipeline: Any = None
    """The trace of a step whose blocks run as stages (`training.pipeline`)."""
    is_in_stage: bool = False
    """Whether one microbatch is being traced, on the mesh axes that a single stage has."""
    quantizing: Any = None
    """The scope of `quantize_on_load` that is open (`checkpoint.quantized_loading`)."""
    offload_inputs: Function | None = None
    """If blocks' inputs go to the host, it gets their bytes on all devices (`training.step`)."""
    side_results: list[Tensor] | None = None
    """Collects tensors for the step's metrics, also from inside rematerialized blocks."""
    inner_traces: dict[str, Any] | None = None
    """Collects the layers that get a trace of their own, by the name of that trace."""
    receive_gradients: Function | None = None
    """Receives the gradients that `train_step` gives to an optimizer (`training.stages`)."""


_current = Scoped(Trace())
current_trace = _current.get


@contextlib.contextmanager
def tracing(**changes: Any) -> Iterator[None]:
    """Changes some fields of the current trace for the length of a `with` block."""
    with _current.set(_current.get()._replace(**changes)):
        yield


class UnknownSizeError(ValueError):
    """Raised when a manual region, the fused loss or long attention meets a dynamic size."""

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        if (errors := current_trace().size_errors) is not None:
            errors.append(self)
