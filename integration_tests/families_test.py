"""Each of KerasHub's text models under a context axis: its numbers, and the path that it takes."""

import re
import warnings

import keras
import numpy as np
import pytest

import keras_dist as kd
from integration_tests.parity import (
    ON_JAX,
    ROOT,
    assert_fits_alike,
    in_context,
    integers,
    normal,
    twins,
)
from integration_tests.programs import shapes_in_step, squares_in_step

pytestmark = [pytest.mark.keras_hub, pytest.mark.usefixtures("short_is_long")]

LENGTH = 44
OPTIONS = {
    "max_sequence_length": LENGTH,
    "max_position_embeddings": LENGTH,
    "dropout": 0.1,
    "sliding_window": 9,
    "sliding_window_size": 9,
    "use_sliding_window_attention": True,
    "attention_logit_soft_cap": 2.0,
}


def paths_in_manual():
    table = (ROOT / "docs/long-context.md").read_text().partition("| Path | Families |")[2]
    rows = re.findall(r"^\| (\w[^|]*) \| ([^|]+) \|$", table.partition("\n\n")[0], re.MULTILINE)
    return {name: path for path, names in rows for name in names.split(", ")}


def build(name, **options):
    from integration_tests.backbones import catalog

    backbone = catalog.build(f"{name}Backbone", text_only=True, **OPTIONS | options)
    outputs = backbone(backbone.input)
    if isinstance(outputs, dict):
        outputs = outputs.get("decoder_sequence_output", outputs.get("sequence_output"))
    model = keras.Model(backbone.input, keras.layers.Dense(4)(outputs))
    model.compile(keras.optimizers.Adam(0.01, epsilon=1e-3), "mse")
    return model


def batch_for(model, length):
    def values(given):
        if "mask" in given.name:
            return np.arange(length) < [[length], [30], [9], [41]]
        is_text = "token" in given.name or "input" in given.name
        return integers(60 if is_text else 2, 4, length) + is_text

    x = keras.tree.map_structure(lambda given: values(given).astype(given.dtype), model.input)
    return x, normal(4, length, 4)


@pytest.mark.slow(but=["Llama3"], on="jax")
@pytest.mark.slow(on="tensorflow")
@pytest.mark.parametrize("name", paths_in_manual())
def test_family_takes_the_path_that_the_manual_says(name):
    reference, model = twins(lambda: build(name), in_context(2, 2))
    length = 68 if name.startswith("Qwen3_5") else LENGTH  # Its linear attention has chunks of 64.
    batch = batch_for(model, length)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", kd.LayoutWarning)
        assert_fits_alike(reference, model, *batch, batch_size=4, tolerance=1e-4)
    said = "\n".join(str(x.message) for x in caught if x.category is kd.LayoutWarning)
    holds, gathers = "The attention layer" in said, "work along the sequence" in said
    path = "Holds its scores" if holds else "Gathers the sequence" if gathers else "Tiles"
    by_backend = {"Tiles on JAX": "Tiles" if ON_JAX else "Gathers the sequence"}
    assert path == by_backend.get(paths_in_manual()[name], paths_in_manual()[name]), said
    if holds:  # Relative positions run both ways.
        assert any({length, 2 * length} <= set(shape) for shape in shapes_in_step(model, batch))
    else:
        assert not squares_in_step(model, batch, length)


def test_manual_lists_every_causal_language_model():
    from keras_hub import models

    tasks = [
        x for x in vars(models).values() if isinstance(x, type) and issubclass(x, models.CausalLM)
    ]
    names = {x.backbone_cls.__name__.removesuffix("Backbone") for x in tasks if x.backbone_cls}
    with_other_inputs = {"BLIP2", "Moonshine", "PARSeq", "PaliGemma", "Gemma4Assistant"}
    assert names - with_other_inputs <= paths_in_manual().keys()
