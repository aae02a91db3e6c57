"""What to try when a dry run does not fit, starting with the largest part of its peak."""

import math

import keras

from keras_dist import compat
from keras_dist.backends import backend
from keras_dist.core.chips import GPUS, is_cpu
from keras_dist.core.formatting import format_bytes
from keras_dist.model.policy import Policy, VariableInfo
from keras_dist.model.sizes import variable_bytes
from keras_dist.tools.report import Report

_SHARE_WORTH_ADVICE = 0.2
_MOST_OF_A_GPU = 0.93
"""The largest share of a GPU's memory for JAX. NCCL, cuDNN and the code need the rest."""


def advice_for(
    report: Report, infos: list[VariableInfo], layers: list[keras.Layer], policy: Policy
) -> list[str]:
    # A sharded weight and its gradient are briefly unsharded, whatever the batch size.
    sharded = [s for s in infos if s.record.role == "weight" and _is_sharded(s)]
    largest = max(sharded, key=lambda s: variable_bytes(s.variable), default=None)
    gathered = min(2 * variable_bytes(largest.variable), report.temporary_bytes) if largest else 0
    parts = [
        (report.weight_bytes + report.optimizer_bytes, _on_state(report, infos)),
        (
            report.temporary_bytes + report.cache_bytes - gathered,
            _on_temporaries(report, layers, policy),
        ),
    ]
    if largest:
        parts.append((gathered, [f"Gather less of {largest.key!r}: use a larger tensor axis."]))
    parts.sort(key=lambda part: -part[0])
    least = _SHARE_WORTH_ADVICE * report.peak_bytes
    advice = [line for size, lines in parts if size >= least for line in lines]
    advice += _on_offload(report, policy) + _lossy(report, infos, layers)
    is_chip_limit = report.memory_bytes == report.hardware.memory
    if is_cpu(report.hardware) and is_chip_limit:
        return advice  # More virtual devices would share the same memory.
    gpu = GPUS.get(report.hardware.name) if is_chip_limit else None
    if gpu and (share := report.peak_bytes / gpu.hardware.memory) <= _MOST_OF_A_GPU:
        fraction = math.ceil(100 * share) / 100
        advice.insert(0, f"Let JAX take more of a GPU: XLA_PYTHON_CLIENT_MEM_FRACTION={fraction}.")
    more = len(report.mesh.devices) * -(-report.peak_bytes // report.memory_bytes)
    return [*advice, f"Use more chips: about {more} for the same global batch."]


def _is_sharded(info: VariableInfo) -> bool:
    return info.record.decision is not None and any(info.record.decision.spec)


def _on_state(report: Report, infos: list[VariableInfo]) -> list[str]:
    held = report.weight_bytes + report.optimizer_bytes
    least = sum(variable_bytes(s.variable) for s in infos) // len(report.mesh.devices)
    advice = []
    if held > 1.5 * least:
        advice.append(
            "Shard the weights and slots over more axes, as FullyShardedDataParallel does: they "
            f"would take {format_bytes(least)} of each chip, not {format_bytes(held)}."
        )
    return advice


def _lossy(report: Report, infos: list[VariableInfo], layers: list[keras.Layer]) -> list[str]:
    """These come last, because they change the numbers."""
    advice = []
    is_8bit = any(x.record.role == "slot" and "int8" in x.variable.dtype for x in infos)
    if report.optimizer_bytes >= _SHARE_WORTH_ADVICE * report.peak_bytes and not is_8bit:
        advice.append(
            "With other numbers, keep less optimizer state: keras_dist.optimizers.AdamW8bit, "
            "Adafactor or LoRA."
        )
    held = report.weight_bytes + report.optimizer_bytes
    is_quantized = any(layer.quantization_mode for layer in layers)
    if held >= _SHARE_WORTH_ADVICE * report.peak_bytes and not is_quantized:
        advice.append(
            "With other numbers, store the weights in fewer bits: as bfloat16, or as QLoRA does, "
            "by keras_dist.quantize_on_load('int4') and LoRA."
        )
    return advice


def _on_offload(report: Report, policy: Policy) -> list[str]:
    if report.step != "train" or not backend().traits.can_offload or is_cpu(report.hardware):
        return []
    if report.optimizer_bytes >= _SHARE_WORTH_ADVICE * report.peak_bytes:
        size = format_bytes(report.optimizer_bytes)
        return [f"Keep {size} of slots on the host, with the same numbers: offload='optimizer'."]
    has_blocks = policy.offload != "all" and not report.remat.startswith("nothing")
    return [
        "Keep the blocks' inputs on the host, with the same numbers: offload='all'."
    ] * has_blocks


def _on_temporaries(report: Report, layers: list[keras.Layer], policy: Policy) -> list[str]:
    if report.step in ("predict", "generate"):
        return ["Take fewer or shorter rows at a time."]
    advice = ["Run the batch in more microbatches, which keeps its numbers, or make it smaller."]
    if report.remat.startswith("nothing") and not any(map(compat.was_made_under_remat, layers)):
        by_hand = "remat=lambda layer: ..., or keras.RematScope"
        how = "remat='auto'" if policy.remat is None else by_hand
        advice.append(f"Recompute activations: {how}.")
    if not any(layer.compute_dtype in ("bfloat16", "float16") for layer in layers):
        advice.append("Compute in bfloat16: keras.config.set_dtype_policy('mixed_bfloat16').")
    return advice
