"""The public functions of logits, for losses that users write themselves."""

import functools
import numbers

import keras
from keras import ops

from keras_dist.compat.patch import not_for_autograph
from keras_dist.core.export import export_in
from keras_dist.core.types import Function, Tensor
from keras_dist.ops.loss.passes import per_token


@export_in("ops")
@not_for_autograph
def token_log_probs(logits: Tensor, labels: Tensor) -> Tensor:
    """Returns each label's log-probability, in float32 and with the labels' shape.

    Under a distribution, in a compiled function, logits that come from a model's output layer are
    computed a tile at a time and never exist whole. So it is with `entropy` and `kl_divergence`.

    Args:
        logits: Of shape (..., classes).
        labels: Integers of shape (...). One that is no class, such as -100, gives 0.

    ```python
    keras_dist.ops.token_log_probs(np.zeros((2, 3, 8)), np.ones((2, 3), "int32"))
    ```
    """
    logits, labels = _as_logits(logits, "logits"), _as_tensor(labels)
    has_column = len(labels.shape) == len(logits.shape) and labels.shape[-1] == 1
    own = ops.squeeze(labels, -1) if has_column else labels
    _check_same(
        own.shape,
        logits.shape[:-1],
        f"labels of shape {labels.shape} for logits of shape {logits.shape}",
    )
    result = _apply(_log_probs, own, logits)
    return ops.expand_dims(result, -1) if has_column else result


@export_in("ops")
@not_for_autograph
def entropy(logits: Tensor) -> Tensor:
    """Returns the entropy of each token's distribution, in nats and in float32.

    Args:
        logits: Of shape (..., classes).

    ```python
    keras_dist.ops.entropy(np.zeros((2, 3, 8)))
    ```
    """
    return _apply(_entropy, None, _as_logits(logits, "logits"))


@export_in("ops")
@not_for_autograph
def kl_divergence(
    teacher_logits: Tensor, student_logits: Tensor, temperature: float = 1.0
) -> Tensor:
    """Returns each token's KL(teacher, student), in float32.

    Args:
        teacher_logits: Of shape (..., classes).
        student_logits: Of the same shape.
        temperature: Divides both. The result is not multiplied by its square.

    ```python
    keras_dist.ops.kl_divergence(np.zeros((2, 3, 8)), np.ones((2, 3, 8)), temperature=2.0)
    ```
    """
    teacher = _as_logits(teacher_logits, "teacher_logits")
    student = _as_logits(student_logits, "student_logits")
    _check_same(
        teacher.shape, student.shape, f"logits of shapes {teacher.shape} and {student.shape}"
    )
    if isinstance(temperature, keras.Variable) or ops.is_tensor(temperature):
        temperature = ops.cast(temperature, "float32")
        teacher, student, temperature = teacher / temperature, student / temperature, 1
    if not isinstance(temperature, numbers.Real):
        raise TypeError(f"temperature must be a number, but is {temperature!r}.")
    if not 0 < float(temperature) < float("inf"):
        raise ValueError(f"temperature must be positive and finite, but is {temperature}.")
    return _apply(functools.partial(_divergence, float(temperature)), None, teacher, student)


def _apply(function: Function, labels: Tensor, *logits: Tensor) -> Tensor:
    tiled = per_token(function, labels, logits, likely=_entropy)
    return function(labels, *logits) if tiled is None else tiled


def _as_tensor(x: Tensor) -> Tensor:
    return x if isinstance(x, keras.KerasTensor) or ops.is_tensor(x) else ops.convert_to_tensor(x)


def _as_logits(x: Tensor, name: str) -> Tensor:
    if not len((x := _as_tensor(x)).shape):
        raise ValueError(f"{name} must have shape (..., classes), but is a scalar.")
    return x


def _check_same(first: tuple, second: tuple, given: str) -> None:
    sizes = zip(first, second, strict=False)
    differ = any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in sizes)
    if differ or len(first) != len(second):
        raise ValueError(f"The shapes must agree token by token, but got {given}.")


def _log_softmax(logits: Tensor, temperature: float = 1) -> Tensor:
    x = ops.cast(logits, "float32")
    x = x if temperature == 1 else x / temperature
    x -= ops.stop_gradient(ops.max(x, -1, keepdims=True))
    return x - ops.log(ops.sum(ops.exp(x), -1, keepdims=True))


def _log_probs(labels: Tensor, logits: Tensor) -> Tensor:
    """A comparison keeps sharded classes where they are, and a gather would not."""
    classes = ops.arange(logits.shape[-1], dtype="int32")
    is_label = ops.equal(ops.expand_dims(ops.cast(labels, "int32"), -1), classes)
    return ops.sum(ops.where(is_label, _log_softmax(logits), 0.0), -1)


def _expected(log_probs: Tensor, values: Tensor) -> Tensor:
    """A class that is masked with minus infinity adds nothing, and gets no NaN for a gradient."""
    return ops.sum(ops.exp(log_probs) * ops.where(log_probs == float("-inf"), 0.0, values), -1)


def _entropy(_: None, logits: Tensor) -> Tensor:
    log_probs = _log_softmax(logits)
    return -_expected(log_probs, log_probs)


def _divergence(temperature: float, _: None, teacher: Tensor, student: Tensor) -> Tensor:
    target, own = (_log_softmax(x, temperature) for x in (teacher, student))
    return _expected(target, target - own)
