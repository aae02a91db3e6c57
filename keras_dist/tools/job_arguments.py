"""The arguments that `keras-dist dry-run` and `search` share: a model, a batch and chips."""

import argparse
import contextlib
import json
import os
import runpy
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import keras_dist
from keras_dist.core.types import Device, Function
from keras_dist.tools.arguments import STEPS, named_shape, positive, shape
from keras_dist.tools.printing import printing_to_stderr


class Job(NamedTuple):
    build_model: Function
    batch_for: Function
    devices: list[Device]


class Verdict(NamedTuple):
    fits: bool
    text: str
    figures: dict[str, Any]


def add_job_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="file.py:function, which returns a compiled model, or a KerasHub preset")
    add("--topology", required=True, help="one node or slice, such as h100-8 or v5e-8")
    add("--nodes", "--slices", dest="slices", type=positive, default=1, help="how many of them")
    add("--node-bandwidth", metavar="SPEED", help="of a node's link to the others, such as 100Gbps")
    add("--batch-shape", type=shape, required=True, help="of the global input, such as 64x2048")
    add(
        "--input-shape",
        type=named_shape,
        action="append",
        default=[],
        metavar="NAME=SHAPE",
        help="for an input that --batch-shape does not describe; may be repeated",
    )
    add("--step", choices=STEPS, default="train", help="the kind of step to compile")
    add("--input-dtype", help="by default the model's own, or float32")
    add("--label-shape", type=shape, help="by default, from the model's output and loss")
    add("--dtype-policy", help="such as mixed_bfloat16")
    add("--optimizer", help="adamw8bit or the name of one of Keras's, in place of the model's own")
    add("--lora", type=positive, metavar="RANK", help="train only LoRA adapters of this rank")
    add("--lora-targets", nargs="+", metavar="NAME", help="the layers that get adapters, by name")
    add("--quantize", choices=["int8", "int4"], help="quantize the weights, as for QLoRA")
    add("--offload", choices=["optimizer", "all"], help="what to keep in the host's memory")
    add("--microbatches", type=positive, metavar="N", help="run a batch as this many smaller ones")
    add("--memory-limit", metavar="SIZE", help="such as 32GiB, if less than the chip has")
    add("--json", action="store_true", help="print the report as JSON")


def run_on_job(arguments: argparse.Namespace, judge: Callable[[Job], Verdict]) -> int:
    """Runs `judge` on the job in the arguments, prints its verdict, and returns the exit status."""
    os.environ["KERAS_BACKEND"] = "jax"
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    failure = f"{arguments.parser.prog}: error:"
    try:
        with printing_to_stderr():
            verdict = judge(_job(arguments))
    except (ValueError, TypeError, ImportError, OSError) as error:
        print(failure, error, file=sys.stderr)
        return 2
    except SystemExit as error:  # Its status would be taken for a verdict.
        print(failure, f"the model's code exited: {error.code}", file=sys.stderr)
        return 2
    except Exception:  # noqa: BLE001
        traceback.print_exc()
        return 2
    print(json.dumps(verdict.figures, indent=2) if arguments.json else verdict.text)
    return 0 if verdict.fits else 1


def _job(arguments: argparse.Namespace) -> Job:
    import keras  # noqa: PLC0415

    from keras_dist.tools.sample_batch import sample_batch  # noqa: PLC0415

    is_tpu = arguments.topology.lower().startswith(("v4", "v5", "v6", "tpu"))
    make_devices = keras_dist.tpu_devices if is_tpu else keras_dist.gpu_devices
    devices = make_devices(arguments.topology, arguments.slices)
    if arguments.dtype_policy:
        keras.config.set_dtype_policy(arguments.dtype_policy)

    def batch_for(model: Any) -> Any:
        shapes = arguments.batch_shape, arguments.label_shape
        return sample_batch(model, *shapes, arguments.input_dtype, dict(arguments.input_shape))

    if arguments.lora_targets and not arguments.lora:
        raise ValueError("--lora-targets needs --lora, which gives the adapters' rank.")
    build, mode = _builder(arguments.model), arguments.quantize

    def build_model() -> Any:
        with keras_dist.quantize_on_load(mode) if mode else contextlib.nullcontext():
            model = build()
        return _changed(model, arguments.optimizer, arguments.lora, arguments.lora_targets)

    return Job(build_model, batch_for, devices)


def _changed(model: Any, optimizer: str | None, rank: int | None, targets: list[str] | None) -> Any:
    """Applies `--optimizer` and `--lora` to a model, and keeps its loss and metrics."""
    import keras  # noqa: PLC0415

    if not isinstance(model, keras.Model) or not model.compiled:
        return model  # The dry run says what is wrong with it.
    if rank and hasattr(model, "backbone") and not targets:
        model.backbone.enable_lora(rank)
    elif rank:
        _enable_lora(model, rank, targets)
    if rank and not any("lora" in weight.name for weight in model.trainable_weights):
        raise ValueError(
            f"--lora needs a built layer that takes adapters: {model.name!r} has none."
        )
    if optimizer:
        kinds = {name.lower(): x for name, x in vars(keras.optimizers).items() if name[0].isupper()}
        kinds["adamw8bit"] = keras_dist.optimizers.AdamW8bit
        if optimizer.lower() not in kinds:
            raise ValueError(f"--optimizer is {optimizer!r}, and not one of {sorted(kinds)}.")
        model.optimizer = kinds[optimizer.lower()]()
        if model.dtype_policy.name == "mixed_float16":
            model.optimizer = keras.optimizers.LossScaleOptimizer(model.optimizer)
    return model


def _enable_lora(model: Any, rank: int, targets: list[str] | None) -> None:
    from keras_dist import compat  # noqa: PLC0415

    layers = compat.all_layers(model)
    able = [x for x in layers if x.built and hasattr(x, "enable_lora") and not compat.sublayers(x)]
    if unknown := set(targets or ()) - (names := {layer.name for layer in able}):
        raise ValueError(f"--lora-targets has {min(unknown)!r}, which is none of {sorted(names)}.")
    for layer in able:
        if not targets or layer.name in targets:
            layer.enable_lora(rank)
    for layer in layers:
        for weight in compat.own_variables(layer):
            weight.trainable = "lora" in weight.name


def _builder(name: str) -> Callable[[], Any]:
    file, _, function = name.rpartition(":")
    if name.endswith(".py"):
        raise ValueError(f"Name the function that builds the model, as in {name}:build_model.")
    if not file.endswith(".py"):
        return lambda: _from_preset(name)
    if not Path(file).is_file():
        raise ValueError(f"There is no file {file!r}.")

    def build() -> Any:
        sys.path.insert(0, str(Path(file).resolve().parent))
        from keras_dist.backends.scopes import using  # noqa: PLC0415
        from keras_dist.model.policy import active_policy  # noqa: PLC0415

        with using(active_policy()):  # A distribution that the file sets at its top does not count.
            names = runpy.run_path(file)
        if not callable(names.get(function)):
            raise ValueError(f"{file!r} has no function {function!r}.")
        return names[function]()

    return build


def _from_preset(preset: str) -> Any:
    """Builds a KerasHub preset's language model, or else a classifier on its backbone."""
    try:
        from keras_hub import models  # noqa: PLC0415
    except ImportError as error:
        raise ImportError(
            f"{preset!r} is not file.py:function, and a preset needs KerasHub: {error}"
        ) from error
    backbone = models.Backbone.from_preset(preset, load_weights=False)
    classes = [task for task in vars(models).values() if isinstance(task, type)]
    tasks = [task for task in classes if getattr(task, "backbone_cls", None) is type(backbone)]
    kinds = models.CausalLM, models.ImageClassifier, models.TextClassifier
    for kind, options in zip(kinds, ({}, {"num_classes": 1000}, {"num_classes": 2}), strict=True):
        for task in tasks:
            if issubclass(task, kind):
                return task(backbone=backbone, preprocessor=None, **options)
    raise ValueError(
        f"KerasHub has no language model or classifier for {type(backbone).__name__}. Build the "
        "task in a function, and name it as file.py:function."
    )
