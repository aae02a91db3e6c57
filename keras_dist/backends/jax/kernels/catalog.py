"""JAX's `Kernels`, with a trial of each configuration for `keras-dist check`."""

import dataclasses

from keras_dist.backends.jax import gpus, shardings
from keras_dist.backends.jax.kernels import grouped_matmul as grouped
from keras_dist.backends.jax.kernels import tokamax_library
from keras_dist.backends.jax.kernels.attention import choice, unfused
from keras_dist.backends.jax.kernels.attention.calls import Call
from keras_dist.backends.jax.kernels.attention.masks import Band
from keras_dist.backends.jax.kernels.attention.trials import WINDOW, AttentionTrial
from keras_dist.backends.kernels import Trial
from keras_dist.core.mesh import Mesh

exist_for, choose, constant = choice.exist_for, choice.choose, choice.constant
plain, grouped_matmul = unfused.plain, grouped.choose

_CAUSAL, _WINDOWED = Band(None, 0), Band(WINDOW, 0)
_CHANGES: list[dict] = [
    {"form": "band", "band": _CAUSAL},
    {"form": "lengths", "band": _CAUSAL},
    {"form": "lengths", "band": _WINDOWED, "has_sink": True},
    {"form": "spans", "band": _CAUSAL},
    {"form": "segments", "band": _CAUSAL, "has_sink": True},
    {"form": "ranges"},
    {"form": "dense"},
    {"form": "lengths", "bias_dtype": "bfloat16"},
    {"form": "lengths", "band": _CAUSAL, "has_dropout": True},
    {"form": "band", "band": _CAUSAL, "width": 192},
    {"form": "spans", "band": _WINDOWED, "soft_cap": 5.0, "width": 256, "value_width": 256},
]
"""The configurations to try, as changes to a bfloat16 call with heads of width 128."""


def trials_for(mesh: Mesh) -> tuple[list[Trial], list[str]]:
    device, trials = shardings.own_device(mesh), list[Trial]()
    usual = Call(device, "bfloat16", 128, 128, 128**-0.5, None, "band", Band())
    for changes in _CHANGES:
        call = dataclasses.replace(usual, **{k: v for k, v in changes.items() if k != "has_sink"})
        kernels = (x for x in choice.kernels_for(device) if x.refusal(call) is None)
        if kernel := next(kernels, None):
            trials.append(AttentionTrial(kernel, call, has_sink="has_sink" in changes))
    if multiply := grouped.kernel_for(device, "bfloat16"):
        trials.append(grouped.GroupedTrial(multiply, device, "bfloat16"))
    lacks_tokamax = bool(trials) and gpus.is_nvidia(device) and not tokamax_library.version()
    note = "Soft caps and experts take slower paths without tokamax, which the `cuda` extra brings."
    return trials, [note] * lacks_tokamax
