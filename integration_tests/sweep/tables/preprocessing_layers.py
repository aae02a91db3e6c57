"""Cases for the preprocessing and augmentation layers."""

import numpy as np

from integration_tests.sweep.arrays import IDS, RGB, X, Y, integers, normal, one_hot, uniform
from integration_tests.sweep.cases import New, layer

UNIT_RANGE = {"value_range": (0, 1)}
IMAGE_LAYERS = {
    "AugMix": {"num_chains": 1, "chain_depth": 1, **UNIT_RANGE},
    "AutoContrast": UNIT_RANGE,
    "CenterCrop": {"height": 4, "width": 6},
    "ContrastLimitedAdaptiveHistogramEqualization": {"tile_grid_size": (2, 2), **UNIT_RANGE},
    "Equalization": {"bins": 16, **UNIT_RANGE},
    "RandAugment": {"num_ops": 1, **UNIT_RANGE},
    "RandomBrightness": {"factor": 0.3, **UNIT_RANGE},
    "RandomColorDegeneration": {"factor": 0.5, **UNIT_RANGE},
    "RandomColorJitter": {
        "brightness_factor": 0.2,
        "contrast_factor": 0.2,
        "saturation_factor": 0.2,
        "hue_factor": 0.2,
        **UNIT_RANGE,
    },
    "RandomContrast": {"factor": 0.5, **UNIT_RANGE},
    "RandomCrop": {"height": 4, "width": 6},
    "RandomElasticTransform": {"factor": (1.0, 1.0), **UNIT_RANGE},
    "RandomErasing": {"factor": (1.0, 1.0), **UNIT_RANGE},
    "RandomFlip": {},
    "RandomGaussianBlur": {"factor": (1.0, 1.0), **UNIT_RANGE},
    "RandomGrayscale": {"factor": 0.6},
    "RandomHue": {"factor": 0.5, **UNIT_RANGE},
    "RandomInvert": {"factor": (0.6, 0.6), **UNIT_RANGE},
    "RandomPerspective": {"factor": (1.0, 1.0), "scale": 0.3},
    "RandomPosterization": {"factor": 4, **UNIT_RANGE},
    "RandomRotation": {"factor": 0.2},
    "RandomSaturation": {"factor": 0.5, **UNIT_RANGE},
    "RandomSharpness": {"factor": 0.5, **UNIT_RANGE},
    "RandomShear": {"x_factor": 0.2, "y_factor": 0.2},
    "RandomTranslation": {"height_factor": 0.2, "width_factor": 0.2},
    "RandomZoom": {"height_factor": 0.3},
    "Rescaling": {"scale": 2.0, "offset": -1.0},
    "Resizing": {"height": 12, "width": 4},
    "Solarization": {"addition_factor": 0.2, "threshold_factor": 0.5, **UNIT_RANGE},
}
VOCABULARY = ["a", "b", "c", "d", "e", "f"]
WORDS = np.array([*VOCABULARY, "g", "h"], dtype=object)[IDS]


def cases():
    yield from _images()
    yield from _features()


def _images():
    for name, config in IMAGE_LAYERS.items():
        yield layer(name, RGB, **config)
    # These mix examples, and so move data between the shards of the batch.
    for name in ("CutMix", "MixUp", "Mosaic"):
        yield layer(name, {"images": RGB, "labels": one_hot((4, 10))})
    boxes = {"boxes": uniform(0, 6, (4, 6, 4)), "labels": IDS}
    yield layer(
        "MaxNumBoundingBoxes",
        {"images": RGB, "bounding_boxes": boxes},
        max_number=8,
        bounding_box_format="xyxy",
    )
    steps = [New("layers.RandomFlip"), New("layers.Rescaling", 2.0)]
    yield layer("Pipeline", RGB, layers=steps)


def _features():
    for output_mode in ("count", "multi_hot", "one_hot"):
        yield layer("CategoryEncoding", IDS, num_tokens=8, output_mode=output_mode)
    yield layer("Discretization", X, bin_boundaries=[-1.0, 0.0, 0.5])
    crossed = (integers(0, 8, (8,)), integers(0, 8, (8,), seed=1))
    yield layer("HashedCrossing", crossed, num_bins=6)
    yield layer("Hashing", IDS, num_bins=6)
    yield layer("IntegerLookup", IDS, vocabulary=[5, 1, 3, 6])
    yield layer("Normalization", X, mean=0.5, variance=2.0)
    yield layer("Normalization", X, adapt_to=Y)
    yield layer("StringLookup", WORDS, vocabulary=VOCABULARY)
    yield layer("TextVectorization", (WORDS[:, 0] + " " + WORDS[:, 1]), vocabulary=VOCABULARY)
    audio = normal((4, 64))
    yield layer("MelSpectrogram", audio, fft_length=16, sequence_stride=8, num_mel_bins=4)
    yield layer("STFTSpectrogram", audio[..., None], mode="psd", frame_length=16, frame_step=8)
