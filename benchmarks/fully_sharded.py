"""A small Llama under FSDP: bytes per device, and step times beside the stock ways to shard."""

import collections

from benchmarks import measure

SIDES = ("stock data parallel", "KerasHub's map", "FSDP", "FSDP + tensor")


def _scope(side, count):
    import keras

    import keras_dist as kd

    on_jax = keras.backend.backend() == "jax"
    if side == "FSDP":
        mesh = kd.DeviceMesh((count,), ("fsdp",), kd.list_devices()[:count])
        return kd.FullyShardedDataParallel(mesh, batch_dim_name="fsdp").scope()
    if side == "FSDP + tensor":
        mesh = kd.DeviceMesh((-1, 2), ("fsdp", "tensor"), kd.list_devices()[:count])
        return kd.FullyShardedDataParallel(
            mesh, batch_dim_name="fsdp", tensor_axis="tensor"
        ).scope()
    if side == "KerasHub's map":
        from keras_hub.models import LlamaBackbone

        # Stock Keras cannot apply a map on TensorFlow, so there ours applies it.
        api = keras.distribution if on_jax else kd
        layout_map = LlamaBackbone.get_layout_map(api.DeviceMesh((2, 2), ("batch", "model")))
        return api.ModelParallel(layout_map=layout_map, batch_dim_name="batch").scope()
    if on_jax:
        return keras.distribution.DataParallel().scope()
    import tensorflow as tf

    return tf.distribute.MirroredStrategy(kd.list_devices()).scope()


def _shards(variable):
    """The device and the bytes of each shard, as the backend has them."""
    if hasattr(variable.value, "addressable_shards"):
        return [(shard.device, shard.data.nbytes) for shard in variable.value.addressable_shards]
    import tensorflow as tf

    parts = tf.experimental.dtensor.unpack(variable.value.read_value())
    return [(part.device, part.numpy().nbytes) for part in parts]


def memory():
    import keras_dist as kd
    from benchmarks import models

    kd.use_virtual_devices(8)
    over_ideal = {}
    for side in SIDES[2:]:
        for count in (2, 4, 8):
            with _scope(side, count):
                model, x, y = models.llama(length=8)
            model.train_on_batch(x, y)
            held, total = collections.Counter(), 0
            for variable in kd.get_variable_map(model).values():
                held.update(dict(_shards(variable)))
                total += variable.numpy().nbytes
            over_ideal.setdefault(side, []).append(max(held.values()) / (total / count))
    return over_ideal


def speed(side):
    import keras_dist as kd
    from benchmarks import models

    kd.use_virtual_devices(4)
    with _scope(side, 4):
        return measure.time_fit(*models.llama())


def main():
    rounds = measure.rounds_argument(__doc__)
    sizes, times = [], []
    for backend in ("jax", "tensorflow"):
        for side, ratios in measure.in_process(memory, backend).items():
            sizes.append([backend, side, *(f"{ratio:.3f}" for ratio in ratios)])
        steps = [side["step"] for side in measure.compare(speed, backend, SIDES, rounds).values()]
        times.append([backend, *(f"{s * 1e3:.0f} ms ({s / steps[0]:.2f})" for s in steps)])
    measure.print_table(["Backend", "Distribution", "2 devices", "4 devices", "8 devices"], sizes)
    measure.print_table(["Backend", *SIDES], times)


if __name__ == "__main__":
    main()
