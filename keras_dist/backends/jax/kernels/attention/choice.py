"""Choosing the kernels for a layer's attention, from the device and the mask's structure."""

import dataclasses
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from keras_dist.backends.jax import gpus, shardings
from keras_dist.backends.jax.constants import Replay
from keras_dist.backends.jax.kernels.attention.calls import Call, Kernel
from keras_dist.backends.jax.kernels.attention.cudnn import Cudnn
from keras_dist.backends.jax.kernels.attention.fused import Fused
from keras_dist.backends.jax.kernels.attention.masks import Band, Form
from keras_dist.backends.jax.kernels.attention.mosaic import Mosaic
from keras_dist.backends.jax.kernels.attention.paths import ByFormula, ByKernel, Changes
from keras_dist.backends.jax.kernels.attention.probes import Guess, Prober
from keras_dist.backends.jax.kernels.attention.splash import Splash
from keras_dist.backends.jax.kernels.attention.trials import AttentionTrial
from keras_dist.backends.kernels import Pattern, Problem, Trusts
from keras_dist.core.mesh import Mesh
from keras_dist.core.scores import is_long
from keras_dist.core.types import Device, Tensor

_FORMS: dict[str, tuple[Form, ...]] = {
    "certain": ("band",),
    "fixed": ("band",),
    "padded": ("lengths", "spans", "ranges"),
    "packed": ("segments", "ranges"),
    "ranges": ("ranges",),
    "other": (),
}
_MOST_STRUCTURED = 2
_KERNEL_TILE = 128
_WORDS = {
    "lengths": "the lengths of padded rows",
    "spans": "padding at either end",
    "segments": "packed documents",
    "ranges": "each query's range of keys",
    "dense": "a dense mask",
}


def kernels_for(device: Device) -> list[Kernel]:
    """Returns the device's attention kernels, best first."""
    if device.platform == "tpu":
        return [Splash()]
    gpu = gpus.with_cudnn(device)
    return [Cudnn(gpu), Mosaic(gpu)] if gpu else []


def exist_for(mesh: Mesh) -> bool:
    # A manual region must know along which mesh axes results vary, which kernels do not say.
    return bool(kernels_for(mesh.devices[0])) and not jax.sharding.get_abstract_mesh().manual_axes


def constant(pattern: Pattern, leaves: Sequence[Tensor]) -> float | None:
    replay, used = Replay(), pattern.leaf_numbers
    if any(replay.sources(leaves[number]) for number in used):
        return None
    values = [replay.value(x, np.asarray) if n in used else None for n, x in enumerate(leaves)]
    with jax.core.eval_context():
        return float(np.asarray(pattern(None, values)).item())


def choose(problem: Problem, mesh: Mesh, trusts: Trusts) -> Fused | str:
    device, (_, _, rows, columns) = shardings.own_device(mesh), problem.shape
    if device.platform == "tpu" and not is_long(rows, columns):
        return "the sequence is short"
    scale, soft_cap = problem.scores.scale, problem.scores.soft_cap
    plain = Call(device, problem.dtype, *problem.widths, scale, soft_cap, "band", Band())
    refusals = {kernel.name: kernel.refusal(plain) for kernel in kernels_for(device)}
    if all(refusals.values()):
        return _listed(refusals)
    prober = Prober(problem.leaves, problem.shape)
    changes = prober.changes(problem.scores)
    if any(term.follows_cap for term in changes.biases):
        return "no kernel adds a bias after the soft cap"
    guess, refusals = prober.guess(changes), {}
    bias_dtype = _bias_dtype(changes, problem)
    call = dataclasses.replace(plain, bias_dtype=bias_dtype, has_dropout=bool(changes.kept))
    touched = guess.band.share(rows, columns, _KERNEL_TILE)

    def options(forms: Sequence[Form]) -> Iterator[ByKernel]:
        for form in forms:
            band = Band() if form in ("ranges", "dense") else guess.band
            own = dataclasses.replace(call, form=form, band=band)
            for kernel in kernels_for(device):
                refusal = kernel.refusal(own)
                if refusal is None and trusts(AttentionTrial.like(kernel, own, changes, problem)):
                    yield ByKernel(changes, kernel, own, 1 if form == "dense" else touched)
                    break
                refusals.setdefault(kernel.name, refusal or "failed its check")

    forms = _FORMS[guess.kind]
    is_unmasked = guess == Guess("certain")
    if not problem.has_whole_rows and not is_unmasked:
        forms = ("ranges",) if forms else ()
    found = []
    for option in options(forms):
        found.append(option)
        # Each call of tokamax takes seconds to compile.
        if len(found) == _MOST_STRUCTURED or isinstance(option.kernel, Mosaic):
            break
    is_certain = guess.kind == "certain" and bool(found) and found[0].call.form == "band"
    found += [] if guess.kind == "certain" and found else options(["dense"])
    if not found:
        return _listed(refusals)
    takes_any = guess.kind == "certain" or (
        found[-1].call.form == "dense" and not changes.needs_formula_for_blind_rows
    )
    last = [] if takes_any and not changes.biases else [ByFormula(changes)]
    share = guess.band.share(rows, columns)
    is_same_for_all_heads = jax.eval_shape(changes.mask, list(problem.leaves)).shape[1] == 1
    mask_axes = problem.head_axes if is_same_for_all_heads else ()
    description = _description(found, guess, refusals)
    return Fused(changes, (*found, *last), not is_certain, share, description, mask_axes)


def _bias_dtype(changes: Changes, problem: Problem) -> str | None:
    """Returns the dtype for the bias. Float32 is kept, as rounding would ruin ALiBi's values."""
    if not changes.biases:
        return None
    leaves = list(problem.leaves)
    biases = (jax.eval_shape(lambda x, f=t.pattern: f(None, x), leaves) for t in changes.biases)
    return problem.dtype if all(x.dtype == jnp.dtype(problem.dtype) for x in biases) else "float32"


def _listed(refusals: dict[str, str | None]) -> str:
    return " and ".join(f"{name} {refusal}" for name, refusal in refusals.items())


def _description(found: list[ByKernel], guess: Guess, refusals: dict[str, str | None]) -> str:
    first, call = found[0], found[0].call
    extras = {"a soft cap": call.soft_cap, "a bias": call.bias_dtype, "dropout": call.has_dropout}
    parts = [_WORDS[call.form]] if call.form != "band" else []
    parts += [name for name, applies in extras.items() if applies]
    text = first.kernel.name
    text += f", {guess.band}" if call.form != "dense" and guess.kind != "ranges" else ""
    text += f", with {' and '.join(parts)}" if parts else ""
    passed = refusals if call.form == "dense" else {}
    if first.kernel != kernels_for(call.device)[0]:
        passed = dict([next(iter(refusals.items()))])
    if passed:
        return f"{text}, because {_listed(passed)}"
    return f"{text}, because the mask has no simple structure" if call.form == "dense" else text
