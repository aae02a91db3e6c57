"""One seeded batch for a tiny backbone, derived from the inputs that it declares."""

import keras
import numpy as np

from integration_tests.backbones.tables import tiny

BATCH_SIZE = 4

_AUDIO_SAMPLES = 2048  # Moonshine's three strided convolutions leave four frames of these.
_MASK_PROMPT_SIZE = 4 * tiny.IMAGE_SIZE // tiny.PATCH_SIZE
# SAM 3 reads its (batch, boxes + 1) mask as (queries, keys), which only works if it is square.
_SAM3_BOXES = BATCH_SIZE - 1

# The shape of one example, where an open dimension is not the sequence length.
_EXAMPLE_SHAPES = {
    "Gemma3Backbone": {
        "images": (1, tiny.IMAGE_SIZE, tiny.IMAGE_SIZE, 3),
    },
    "Gemma4Backbone": {"pixel_values": (1, 4, 3 * tiny.PATCH_SIZE**2)},
    "MoonshineBackbone": {
        "encoder_input_values": (_AUDIO_SAMPLES, 1),
        "encoder_padding_mask": (_AUDIO_SAMPLES,),
    },
    "SAM3PromptableConceptBackbone": {"boxes": (_SAM3_BOXES, 5)},
    "SAMBackbone": {"boxes": (1, 2, 2), "masks": (1, _MASK_PROMPT_SIZE, _MASK_PROMPT_SIZE, 1)},
}

# Inputs whose values have a meaning, so that random ones will not do. Every example gets these.
_POSITIONS = np.arange(tiny.SEQUENCE_LENGTH)
_FIXED_EXAMPLES = {
    "box_labels": np.arange(_SAM3_BOXES) % 2,
    "labels": _POSITIONS % 2,
    "num_steps": tiny.DENOISING_STEPS,
    "pixel_position_ids": [[[0, 0], [1, 0], [0, 1], [1, 1]]],
    "position_ids": _POSITIONS,
    "response_mask": _POSITIONS >= 4,
    "segment_ids": _POSITIONS >= 4,
    "vision_indices": [1],
    "vision_mask": _POSITIONS == 1,
}


def inputs_for(name: str, model: keras.Model):
    """Returns `BATCH_SIZE` examples as NumPy arrays, in the structure of `model.input`."""
    rng = np.random.default_rng(0)
    shapes = _EXAMPLE_SHAPES.get(name, {})

    def batch_of(key, declared):
        shape = shapes.get(key) or [size or tiny.SEQUENCE_LENGTH for size in declared.shape[1:]]
        return _values(key, (BATCH_SIZE, *shape), declared.dtype, rng).astype(declared.dtype)

    if isinstance(model.input, dict):
        return {key: batch_of(key, declared) for key, declared in sorted(model.input.items())}
    return keras.tree.map_structure(lambda declared: batch_of(declared.name, declared), model.input)


def _values(key, shape, dtype, rng):
    if key in _FIXED_EXAMPLES:
        return np.stack([_FIXED_EXAMPLES[key]] * BATCH_SIZE)
    if key.endswith("padding_mask"):
        # A different length for each example shows a mask that reached the wrong device.
        lengths = shape[1] - np.arange(BATCH_SIZE) * (shape[1] // 8)
        return np.arange(shape[1]) < lengths[:, None]
    if key.endswith("token_ids"):
        return rng.integers(1, tiny.VOCABULARY_SIZE, shape)
    if keras.backend.is_float_dtype(dtype):
        return rng.uniform(size=shape)
    raise ValueError(f"No rule gives values for the {dtype} input {key!r}. Add one to {__name__}.")
