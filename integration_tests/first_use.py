"""The README's snippet and then plain Keras, as a user runs them after installing the wheel.

It imports nothing from the tests, and is run outside the checkout: python first_use.py README.md
Under the launcher, the processes share its eight devices.
"""

import re
import sys
import sysconfig
from pathlib import Path

import keras
import numpy as np

import keras_dist as kd

assert kd.__file__.startswith(sysconfig.get_path("purelib")), kd.__file__
kd.initialize()
kd.use_virtual_devices(8 // kd.num_processes())


def trained():
    keras.utils.set_random_seed(0)
    layers = [keras.Input((8,)), keras.layers.Dense(32, "tanh"), keras.layers.Dense(10)]
    model = keras.Sequential(layers)
    model.compile("sgd", "mse")
    x = np.random.rand(100, 8)
    model.fit(x, np.random.rand(100, 10), shuffle=False, verbose=0)
    return model, model.predict(x, verbose=0)


_, expected = trained()
exec(re.search(r"```python\n(.*?)```", Path(sys.argv[1]).read_text(), re.S)[1])
model, predictions = trained()
np.testing.assert_allclose(predictions, expected, atol=1e-5)
assert model.weights[0].value.addressable_data(0).shape == (8, 4)
print(f"The README's snippet works with Keras {keras.__version__} on Python {sys.version}.")
