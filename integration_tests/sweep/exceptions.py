"""Every subject that the sweep leaves out, and why."""

BOTH = ("jax", "tensorflow")
JAX = ("jax",)
TENSORFLOW = ("tensorflow",)

# Subjects, the backends on which they are left out, and the reason.
EXCEPTIONS = (
    (
        "layers.Layer layers.Wrapper losses.Loss metrics.Metric optimizers.Optimizer",
        BOTH,
        "Abstract base classes.",
    ),
    (
        (
            "layers.serialize layers.deserialize losses.serialize losses.deserialize losses.get "
            "metrics.serialize metrics.deserialize metrics.get "
            "optimizers.serialize optimizers.deserialize optimizers.get"
        ),
        BOTH,
        "They convert configurations, and see no tensor.",
    ),
    (
        "layers.Input layers.InputLayer layers.InputSpec",
        BOTH,
        "They describe an input, and compute nothing.",
    ),
    ("layers.TorchModuleWrapper", BOTH, "Needs the PyTorch backend."),
    ("layers.FlaxLayer", BOTH, "Needs Flax. It is a thin subclass of `JaxLayer`, which is swept."),
    ("ops.vectorize", TENSORFLOW, "Keras does not implement it on TensorFlow."),
    ("layers.TFSMLayer", JAX, "Needs the TensorFlow backend."),
    ("layers.StringLookup layers.TextVectorization", JAX, "JAX has no tensors of strings."),
)


def names_for(backend):
    return [
        name for names, backends, _ in EXCEPTIONS if backend in backends for name in names.split()
    ]


def as_markdown():
    lines = ["| Subjects | Backends | Reason |", "|---|---|---|"]
    for names, backends, reason in EXCEPTIONS:
        subjects = ", ".join(f"`keras.{name}`" for name in names.split())
        lines.append(f"| {subjects} | {', '.join(backends)} | {reason} |")
    return "\n".join(lines)
