"""Dry runs, which compile the step that `fit` would run without allocating weights."""

from collections.abc import Callable
from typing import Any, NoReturn

import keras
import numpy as np

from keras_dist import compat
from keras_dist.adapters import attention
from keras_dist.adapters.plain_paths import plain_paths_in
from keras_dist.backends import backend
from keras_dist.backends.scopes import dry_run_hook, is_stand_in, using
from keras_dist.backends.step_protocol import CompiledStep, LoweredStep
from keras_dist.cluster.topology import hardware_of, platform_of, slices_of, with_node_bandwidth
from keras_dist.core.chips import CHIPS, GPUS, is_cpu
from keras_dist.core.errors import NoRoomError
from keras_dist.core.export import export
from keras_dist.core.hardware import Hardware
from keras_dist.core.types import Nested, Tensor
from keras_dist.model.inventory import inventory
from keras_dist.model.policy import Policy
from keras_dist.model.preparation import remembered_policy
from keras_dist.model.records import layer_record
from keras_dist.model.sizes import bytes_per_device, is_offloaded
from keras_dist.runtime.progress import progress, shows_progress
from keras_dist.tools.advice import advice_for
from keras_dist.tools.arguments import STEPS
from keras_dist.tools.report import Report
from keras_dist.training import generation, pipeline
from keras_dist.training.fused_loss import fusion


class _Compiled(BaseException):
    """Ends `fit` at its first step. A `BaseException`, so that `except Exception` lets it by."""


@export
def dry_run(
    build_model: Callable[[], keras.Model],
    x: Tensor,
    y: Tensor = None,
    sample_weight: Nested = None,
    *,
    distribution: compat.Distribution,
    step: str = "train",
    node_bandwidth: float | str | None = None,
    verbose: bool = True,
) -> Report:
    """Compiles the step that `fit` or another call would run, and reports its memory and traffic.

    No weights are allocated, and on JAX the mesh may be of `gpu_devices` or `tpu_devices`. On
    TensorFlow it is for the devices at hand, and the peak is an estimate.

    Args:
        build_model: Makes a new model, compiles it and returns it. Its variables hold no values:
            they read as zeros, and what is assigned or loaded is dropped.
        x: With `y` and `sample_weight`, one global batch as `fit` takes it. An array may be
            replaced by anything with its `shape` and `dtype`.
        distribution: One of keras_dist's.
        step: "train", "test", "predict" or "generate". For "generate", `x` is what that method
            takes without a preprocessor, padded to the length of the cache.
        node_bandwidth: One node's link to the others, one way, as in `"100Gbps"` or `"12.5GB/s"`.
            By default, what is usual for the chip.
        verbose: Whether to show progress and print the report.

    Returns:
        A report with `.fits`, `.peak_bytes`, `.flops`, `.collectives`, `.step_seconds`,
        `.exposed_seconds`, `.attention`, `.lowered`, `.compiled` and `.plan`. For "generate" it
        also has `.cache_bytes`, `.token_seconds` and `.token_bytes`.

    ```python
    def build_model():
        model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(16, name="d1")])
        model.compile("adam", "mse")
        return model

    mesh = keras_dist.HybridMesh.from_parallelism(devices=keras_dist.gpu_devices("h100-8"))
    fsdp = keras_dist.FullyShardedDataParallel(mesh, batch_dim_name="fsdp")
    report = keras_dist.dry_run(build_model, np.ones((8, 8)), np.ones((8, 16)), distribution=fsdp)
    ```
    """
    check_builder(build_model)
    if not isinstance(distribution, Policy):
        raise TypeError(f"Expected one of keras_dist's distributions, but got {distribution!r}.")
    report = run_dry(
        build_model,
        lambda _: (x, y, sample_weight),
        distribution,
        verbose,
        step,
        node_bandwidth=node_bandwidth,
    )
    if verbose:
        print(report)
    return report


def check_builder(build_model: object) -> None:
    if isinstance(build_model, keras.layers.Layer) or not callable(build_model):
        raise TypeError(
            "build_model must be a function that makes and compiles the model, so that no weights "
            f"are allocated, but is {build_model!r}."
        )


def check_step(step: object) -> None:
    if step not in STEPS:
        raise ValueError(f"step must be one of {STEPS}, but is {step!r}.")


def run_dry(
    build_model: Callable[[], keras.Model],
    batch_for: Callable[[keras.Model], Nested],
    distribution: Policy,
    verbose: bool,
    step: str = "train",
    inspect: Callable[[keras.Model], None] | None = None,
    node_bandwidth: float | str | None = None,
) -> Report:
    """`inspect` gets the model once its step is traced, and may raise to skip the compile."""
    check_step(step)
    chip = with_node_bandwidth(
        _chip_of(distribution), node_bandwidth, distribution.abstract_mesh.devices
    )
    found: dict[str, Any] = {}
    model = None

    def compile_step(lowered: LoweredStep) -> NoReturn:
        if model is None:
            raise ValueError("build_model must only build: in a dry run, steps cannot be run.")
        if inspect:
            inspect(model)
        found["lowered"], mesh = lowered, distribution.abstract_mesh
        with progress(f"Compiling for {len(mesh.devices)} devices"):
            found["compiled"] = lowered.compile(mesh, slices_of(mesh.devices), chip)
        raise _Compiled

    # The real model, built next, must get the names and seeds that it would have had.
    with compat.names_and_seeds_restored(), using(distribution), shows_progress.set(verbose):
        with dry_run_hook.set(compile_step):
            with progress("Building the model"):
                model = _checked(build_model(), distribution, step)
            shortage = _first_step(model, step, *_as_arrays(batch_for(model)))
        return _report(model, distribution, chip, step, shortage, **found)


def _checked(model: keras.Model, distribution: Policy, step: str) -> keras.Model:
    if not isinstance(model, keras.Model):
        raise TypeError(f"build_model must return a Keras model, but returned {model!r}.")
    if step == "train" and getattr(model, "optimizer", None) is None:
        raise ValueError("build_model must compile the model with an optimizer.")
    if step == "generate" and not hasattr(model, "sampler"):
        raise ValueError(
            f"step='generate' needs a compiled language model of KerasHub's, but {model.name!r} "
            f"is a {type(model).__name__} with no sampler."
        )
    if model.run_eagerly or (step != "generate" and backend().tracer.runs_op_by_op(model)):
        cause = compat.why_not_jitted(model)
        raise ValueError(f"The model {model.name!r} has no compiled step: {cause}")
    older = [s.key for s in inventory(model) if not is_stand_in(s.variable)]
    unbuilt = (layer for layer in compat.all_layers(model) if not layer.built)
    older += [layer.name for layer in unbuilt if not layer_record(layer).is_dry]
    if older:
        raise ValueError(
            f"{older[0]!r} was made before the dry run, which would leave it without values. "
            "Make the model, its optimizer and its metrics inside build_model."
        )
    if (own := remembered_policy(model)) is not distribution:
        raise ValueError(
            f"build_model made the model under {own}, but the dry run is of {distribution}. Do not "
            "set a distribution or open its scope inside build_model."
        )
    return model


def _as_arrays(data: Nested) -> Any:
    def filled(x: Tensor) -> Tensor:
        is_description = isinstance(x, keras.KerasTensor) or not hasattr(x, "__array__")
        if not is_description or not hasattr(x, "shape"):
            return x
        if None in tuple(x.shape):
            raise ValueError(f"A dry run needs the batch's whole shape, but got {x.shape}.")
        return np.zeros(x.shape, getattr(x.dtype, "name", x.dtype))

    return keras.tree.map_structure(filled, data)


def _first_step(
    model: keras.Model, step: str, x: Tensor, y: Tensor, sample_weight: Nested
) -> NoRoomError | None:
    first = keras.tree.flatten(x)[0]
    rows = len(x) if isinstance(first, str) and isinstance(x, list | tuple) else None
    rows = first.shape[0] if len(getattr(first, "shape", ())) else rows
    steps = model.steps_per_execution if backend().trainer.stacks_batches(model) else 1
    if steps > 1 and rows and step != "generate":
        x, y, sample_weight = keras.tree.map_structure(
            lambda a: np.concatenate([a] * steps), (x, y, sample_weight), none_is_leaf=False
        )
    try:
        if step == "generate":
            generation.generate(_generate, model, x)
        elif step == "predict":
            model.predict(x, rows, verbose=0)
        elif step == "test":
            model.evaluate(x, y, batch_size=rows, sample_weight=sample_weight, verbose=0)
        else:
            model.fit(x, y, batch_size=rows, sample_weight=sample_weight, shuffle=False, verbose=0)
    except _Compiled:
        return None
    except NoRoomError as error:
        return error
    except RuntimeError as error:
        if shortage := backend().trainer.memory_shortage(error):
            return shortage
        raise
    raise ValueError(f"{model.name!r} ran no compiled {step} step. Give it one whole batch.")


def _generate(model: keras.Model, x: Nested) -> None:
    """KerasHub's own method would first send the prompts to devices that may not exist."""
    model.make_generate_function()(
        keras.tree.map_structure(keras.ops.array, x), stop_token_ids=None
    )


def _chip_of(policy: Policy) -> Hardware:
    return getattr(policy, "hardware", None) or hardware_of(policy.abstract_mesh.devices)


def _report(
    model: keras.Model,
    policy: Any,
    hardware: Hardware,
    step: str,
    shortage: NoRoomError | None,
    lowered: LoweredStep | None = None,
    compiled: CompiledStep | None = None,
) -> Report:
    mesh = policy.abstract_mesh
    infos = [x for x in inventory(model) if step == "train" or x.record.role != "slot"]
    devices = hardware_of(mesh.devices)
    memory = min((policy.memory_limit or hardware.memory), hardware.memory)
    peak = compiled.peak_bytes if compiled else 0
    if shortage is not None:
        peak, memory = shortage.needed, shortage.available
    slots = [x.variable for x in infos if x.record.role == "slot"]
    offloaded = sum(map(bytes_per_device, filter(is_offloaded, slots)))
    report = Report(
        model.name,
        type(policy).__name__,
        mesh,
        hardware,
        fits=shortage is None and peak <= memory,
        peak_bytes=peak,
        memory_bytes=memory,
        weight_bytes=sum(bytes_per_device(s.variable) for s in infos if s.record.role == "weight"),
        optimizer_bytes=sum(map(bytes_per_device, slots)) - offloaded,
        host_bytes=offloaded + layer_record(model).offloaded_bytes,
        model_flops=lowered.model_flops if lowered else 0,
        notes=lowered.notes if lowered else [],
        compiled=compiled and compiled.executable,
        lowered=lowered and lowered.lowered,
        attention=attention.paths_in(model),
        plain_paths=plain_paths_in(model),
        plan=layer_record(model).plan,
        compiled_for=devices.name,
        platform=platform_of(mesh),
        loss=fusion.describe(model, policy) if step in ("train", "test") else "",
        step=step,
        cache_bytes=sum(layer_record(model).cache_bytes.values()),
        remat=layer_record(model).remat_choice,
        memory_source=_memory_source(policy, _chip_of(policy), devices),
        pipeline=pipeline.describe(model, policy) * (step != "generate"),
    )
    report.flops = report.model_flops / len(mesh.devices)
    if compiled is not None:
        _add_costs(report, compiled)
        _add_host_link(report, offloaded, 1 if policy.roles.stages else policy.microbatches)
    if not report.fits:
        report.advice = advice_for(report, infos, compat.all_layers(model), policy)
    return report


def _memory_source(policy: Any, hardware: Hardware, devices: Hardware) -> str:
    if (policy.memory_limit or hardware.memory) < hardware.memory:
        return "the distribution's memory_limit"
    if hardware == devices and is_cpu(hardware):
        return "this host's memory, divided among its virtual devices"
    source = f"the memory of one {hardware.name}"
    if hardware.name in GPUS:
        share = hardware.memory / GPUS[hardware.name].hardware.memory
        source = f"the {share:.0%} of {source} that JAX takes (XLA_PYTHON_CLIENT_MEM_FRACTION)"
    asked = "" if hardware == devices else ", as the distribution's hardware argument asks"
    return source + asked


def _add_host_link(report: Report, slots: int, microbatches: int) -> None:
    """Blocks' inputs travel while the device works. The update waits for the slots."""
    if report.step_seconds and report.host_bytes:
        inputs, link = microbatches * (report.host_bytes - slots), report.hardware.host_bandwidth
        working = max(report.step_seconds, 2 * inputs / link)
        waiting = working - report.step_seconds + 2 * slots / link  # They come, and then go.
        report.step_seconds += waiting
        if report.exposed_seconds is not None:
            report.exposed_seconds += waiting


def _add_costs(report: Report, compiled: CompiledStep) -> None:
    mesh, chip = report.mesh, report.hardware
    # The compiler counts a loop's body once, and a kernel not at all.
    report.flops, report.collectives = max(compiled.flops, report.flops), compiled.collectives
    tokens = compiled.token_collectives if report.step == "generate" else ()
    report.token_bytes = sum(x.bytes for x in tokens)
    if chip.name not in CHIPS and chip.name == report.compiled_for:
        if not is_cpu(chip):
            note = f"There are no figures for the chip {chip.name!r}, so no estimates."
            report.notes.append(note)
    elif compiled.timing:
        report.step_seconds, report.exposed_seconds = compiled.timing
        report.token_seconds = compiled.token_seconds
    else:
        network = sum(x.seconds(mesh, slices_of(mesh.devices), chip) for x in report.collectives)
        moving = compiled.bytes_accessed / chip.memory_bandwidth
        report.step_seconds = max(report.flops / chip.flops, moving, network)
        if report.step == "generate":
            read = (report.weight_bytes + report.cache_bytes) / chip.memory_bandwidth
            slices = slices_of(mesh.devices)
            report.token_seconds = read + sum(x.seconds(mesh, slices, chip) for x in tokens)
