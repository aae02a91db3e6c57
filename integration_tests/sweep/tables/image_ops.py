"""Cases for `keras.ops.image`."""

import numpy as np

from integration_tests.sweep.arrays import MATRIX, RGB, SPATIAL, normal, uniform
from integration_tests.sweep.cases import SEED
from integration_tests.sweep.tables.numpy_ops import op

IMAGES = SPATIAL[2]
TRANSFORMS = np.float32([1, 0, 0, 0, 1, 0, 0, 0]) + np.float32([0.2] * 6 + [0, 0]) * normal((4, 8))
CORNERS = np.tile(np.float32([[0, 0], [0, 5], [9, 0], [9, 5]]), (4, 1, 1))


def cases():
    for name in ("hsv_to_rgb", "rgb_to_grayscale", "rgb_to_hsv"):
        yield op(f"image.{name}", RGB)
    for interpolation in ("bilinear", "nearest"):
        yield op("image.affine_transform", IMAGES, TRANSFORMS, interpolation)
        yield op("image.resize", IMAGES, (12, 4), interpolation)
    yield op("image.resize", RGB, (4, 12), "bicubic", antialias=True)
    yield op("image.resize", RGB, (4, 4), crop_to_aspect_ratio=True)
    yield op("image.crop_images", IMAGES, 1, 2, target_height=4, target_width=6)
    yield op("image.pad_images", IMAGES, 1, 2, target_height=8, target_width=14)
    yield op("image.elastic_transform", RGB, alpha=2.0, sigma=1.0, seed=SEED)
    yield op("image.extract_patches", IMAGES, 2)
    yield op("image.extract_patches_3d", SPATIAL[3], 2)
    yield op("image.reconstruct_patches", normal((4, 6, 2, 8)), (2, 2))
    yield op("image.gaussian_blur", IMAGES)
    yield op("image.map_coordinates", MATRIX, uniform(0, 3, (2, 8)), 1)
    yield op("image.perspective_transform", IMAGES, CORNERS, CORNERS + 0.3 * normal((4, 4, 2)))
    yield op(
        "image.scale_and_translate",
        IMAGES,
        (4, 12, 6, 8),
        np.float32([2, 0.6]),
        np.float32([0.3, -0.2]),
        (1, 2),
        "linear",
    )
    yield op("image.sobel_edges", IMAGES)
    yield op(
        "image.ssim", uniform(0, 1, IMAGES.shape), uniform(0, 1, IMAGES.shape, 1), filter_size=3
    )
