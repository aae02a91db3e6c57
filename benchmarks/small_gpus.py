"""QLoRA and offloading by XLA's GPU compiler, and the host memory that planning them takes."""

import argparse
import contextlib
import resource

from benchmarks import measure

_EIGHT, _SEVENTY = (32, 32, 4096, 14336), (80, 64, 8192, 28672)
_QLORA = {"length": 2048, "quantize": "int4"}
_LEAN = {**_QLORA, "dtype": "bfloat16", "offload": "all"}
CASES = {
    "70B int4, h100-1": {"sizes": _SEVENTY, "topology": "h100-1", **_QLORA},
    "70B int4, rtx4090-2": {"sizes": _SEVENTY, "topology": "rtx4090-2", **_QLORA},
    "70B int4, h100-1, lean": {"sizes": _SEVENTY, "topology": "h100-1", **_LEAN},
    "70B int4, rtx4090-2, lean": {"sizes": _SEVENTY, "topology": "rtx4090-2", **_LEAN},
    "8B int4, t4-1": {"sizes": _EIGHT, "topology": "t4-1", "dtype": "mixed_float16", **_QLORA},
    "8B, a100-40gb-4": {"sizes": _EIGHT, "topology": "a100-40gb-4", "length": 4096},
    "8B, slots offloaded": {
        "sizes": _EIGHT,
        "topology": "a100-40gb-4",
        "length": 4096,
        "offload": "optimizer",
    },
    "8B at 512k, all offloaded": {
        "sizes": _EIGHT,
        "topology": "h100-8",
        "length": 2**19,
        "offload": "all",
    },
}


def compiled(sizes, topology, length, dtype="mixed_bfloat16", quantize=None, offload=None):
    """Each chip has one row, unless the sequence is so long that all share one."""
    import keras
    from keras_hub.models import LlamaBackbone, LlamaCausalLM

    import keras_dist as kd
    from benchmarks.jobs import token_batch

    def build():
        with kd.quantize_on_load(quantize) if quantize else contextlib.nullcontext():
            backbone = LlamaBackbone(128256, *sizes, 8)
        if quantize:
            backbone.enable_lora(16)
        model = LlamaCausalLM(backbone, preprocessor=None, compile=False)
        model.compile(keras.optimizers.AdamW(), weighted_metrics=None)
        return model

    keras.config.set_dtype_policy(dtype)
    mesh = kd.DeviceMesh(
        (1, -1) if length > 2**16 else (-1, 1), ("fsdp", "context"), kd.gpu_devices(topology)
    )
    fsdp = kd.FullyShardedDataParallel(
        mesh,
        batch_dim_name="fsdp",
        context_axis="context",
        remat="full",
        fused_loss=True,
        offload=offload,
    )
    report = kd.dry_run(build, *token_batch(mesh.shape[0], length), distribution=fsdp)
    planning = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    held = report.weight_bytes, report.peak_bytes, report.host_bytes
    return [
        *(f"{x / 2**30:.1f}" for x in held),
        f"{report.step_seconds:.2f}",
        f"{planning / 1e9:.1f}",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES)
    header = [
        "Job",
        "Weights, GiB",
        "Peak, GiB",
        "On the host, GiB",
        "Estimated step, s",
        "Planning, GB",
    ]
    only = parser.parse_args().only
    measure.print_table(
        header, ([x, *measure.in_process(compiled, "jax", **CASES[x])] for x in only)
    )


if __name__ == "__main__":
    main()
