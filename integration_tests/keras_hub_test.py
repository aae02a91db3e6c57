"""KerasHub's models train, generate, load and save under our distributions."""

import keras
import numpy as np
import pytest

import keras_dist as kd
from integration_tests.language_models import batch, causal_lm, compiled
from integration_tests.parity import (
    assert_close,
    assert_fits_alike,
    fsdp,
    fsdp_2d,
    integers,
    mesh_of,
    shard_shape,
    twins,
)

pytestmark = pytest.mark.keras_hub


def assert_generates_alike(reference, model, count):
    prompts = batch(count)[0]
    expected = reference.generate(prompts, stop_token_ids=None)
    assert_close(model.generate(prompts, stop_token_ids=None), expected, 0)
    assert (expected["token_ids"] != prompts["token_ids"]).any()


@pytest.mark.slow(but=["Llama"])
@pytest.mark.parametrize("name", ["GPT2", "Llama", "Gemma"])
def test_causal_models(name):
    reference, model = twins(lambda: causal_lm(name, layers=1), fsdp_2d())
    assert_fits_alike(reference, model, *batch(12), batch_size=4)
    assert_generates_alike(reference, model, 4)


def test_keras_hubs_own_layout_map_and_one_prompt():
    from keras_hub.models import GemmaBackbone

    mesh = mesh_of(batch=2, model=2)
    layout_map = GemmaBackbone.get_layout_map(mesh)
    distribution = kd.ModelParallel(layout_map=layout_map, batch_dim_name="batch")
    reference, model = twins(lambda: causal_lm("Gemma", 1, num_key_value_heads=1), distribution)
    for twin in (reference, model):
        keras.utils.set_random_seed(0)
        twin.compile(sampler="top_k")
    with pytest.warns(kd.LayoutWarning, match="key/kernel"), distribution.scope():
        assert_generates_alike(reference, model, 1)


def test_bert():
    from keras_hub import models

    def build():
        backbone = models.BertBackbone(64, 1, 4, 16, 32, max_sequence_length=8)
        model = models.BertTextClassifier(backbone=backbone, num_classes=4, preprocessor=None)
        model.compile(keras.optimizers.Adam(0.01, epsilon=1e-3))
        return model

    x = {**batch(12)[0], "segment_ids": integers(2, 12, 8)}
    assert_fits_alike(*twins(build, fsdp_2d()), x, integers(4, 12), batch_size=4)


def test_preset_and_lora_round_trip(tmp_path):
    from keras_hub import models

    def load(folder):
        backbone = models.Backbone.from_preset(str(tmp_path / folder))
        return compiled(models.LlamaCausalLM(backbone=backbone, preprocessor=None))

    causal_lm("Llama", layers=1).backbone.save_to_preset(str(tmp_path / "base"))
    reference = load("base")
    with fsdp().scope():
        model = load("base")
    assert_close(model.get_weights(), reference.get_weights(), 0)
    kd.get_variable_map(model)
    for twin in (reference, model):
        keras.utils.set_random_seed(0)
        twin.backbone.enable_lora(4)
    assert_fits_alike(reference, model, *batch(12), batch_size=4)
    for weight in model.weights:
        assert weight.ndim == 1 or np.prod(shard_shape(weight)) * 4 == np.prod(weight.shape)

    model.backbone.save_lora_weights(tmp_path / "tuned.lora.h5")
    model.backbone.save_to_preset(str(tmp_path / "tuned"))
    adapted, x = load("base"), batch(4)[0]
    adapted.backbone.load_lora_weights(tmp_path / "tuned.lora.h5")
    assert_close([adapted(x), load("tuned")(x)], [reference(x)] * 2)


def test_quantized_weights_load_into_a_preset_that_is_quantized_alike(tmp_path):
    from keras_hub.models import Backbone

    causal_lm("Llama", layers=1).backbone.save_to_preset(str(tmp_path / "base"))
    with fsdp().scope():
        saved, loaded = (Backbone.from_preset(str(tmp_path / "base")) for _ in range(2))
    saved.set_weights([2 * weight for weight in saved.get_weights()])
    for backbone in (saved, loaded):
        backbone.quantize("int8")
    saved.save_weights(tmp_path / "int8.weights.h5")
    loaded.load_weights(tmp_path / "int8.weights.h5")
    assert_close(loaded.get_weights(), saved.get_weights(), 0)


@pytest.mark.slow(but=["MixtralBackbone"], on="jax")
@pytest.mark.slow(but=["ResNetBackbone"], on="tensorflow")
@pytest.mark.parametrize("name", ["MixtralBackbone", "ResNetBackbone", "ViTBackbone"])
def test_backbones(name):
    from integration_tests.backbones.checks import check

    assert check(name).problems == []


def test_every_backbone_is_in_the_sweep():
    from integration_tests.backbones import catalog

    names = set(catalog.list_backbones()) - set(catalog.CANNOT_BE_BUILT)
    assert [name for name in names if not catalog.is_covered(name)] == []
