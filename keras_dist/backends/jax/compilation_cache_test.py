import pytest

from integration_tests.parity import run_python

_SCRIPT = """
    import jax, numpy as np, keras_dist
    from jax import lax

    keras_dist.use_virtual_devices(2)
    keras_dist.DataParallel()
    mesh, events = jax.sharding.Mesh(jax.devices(), ("a",)), []
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))

    def swap(x):
        return lax.ppermute(x, "a", [(0, 1), (1, 0)])

    for name, first in {
        "nested": lambda x: lax.fori_loop(0, 3, lambda _, x: swap(x + 1), x),
        "flat": lambda x: lax.fori_loop(0, 3, lambda _, x: x + 1, x),
    }.items():
        for _ in ("compiled", "from the cache"):
            xs = [np.full((1024, 128), n, "float32") for n in range(12)]
            step = jax.jit(jax.shard_map(
                lambda xs: [first(xs[0]), *map(swap, xs[1:])],
                mesh=mesh, in_specs=jax.P("a"), out_specs=jax.P("a"),
            ))
            xs = jax.device_put(xs, jax.NamedSharding(mesh, jax.P("a")))
            events.clear()
            for n in range(300):
                xs = step(xs) if n % 5 else jax.block_until_ready(step(xs))
        hits = events.count("/jax/compilation_cache/cache_hits")
        print(name, hits, *(int(np.asarray(x).mean()) for x in xs[:3]))
"""


@pytest.mark.versions
def test_cached_programs_keep_the_order_of_their_collectives(tmp_path):
    # With a thread for each device, two that wait in different collectives never wake.
    printed = run_python(_SCRIPT, JAX_COMPILATION_CACHE_DIR=str(tmp_path), PJRT_NPROC="2")
    nested, flat = (line.split() for line in printed.splitlines())
    assert nested[2:] == flat[2:] == ["900", "1", "2"]
    assert flat[1] == "1"
