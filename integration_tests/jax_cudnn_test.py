"""Our calls of cuDNN, against the checks that JAX makes while it traces the kernel."""

import hypothesis
import jax
import jax.numpy as jnp
import pytest
from hypothesis import strategies as st

from integration_tests.compile_only import shaped
from integration_tests.parity import fsdp
from keras_dist.backends.jax.gpus import Gpu
from keras_dist.backends.jax.kernels.attention.calls import Call, Operands
from keras_dist.backends.jax.kernels.attention.cudnn import Cudnn
from keras_dist.backends.jax.kernels.attention.masks import Band, Range


@pytest.mark.versions
@hypothesis.settings(max_examples=80)
@hypothesis.given(
    length=st.sampled_from([64, 1024, 30, 17, 1025]),
    widths=st.sampled_from([(64, 64), (128, 128), (256, 256), (20, 20), (192, 128), (24, 16)]),
    groups=st.sampled_from([1, 4]),
    form=st.sampled_from(["band", "lengths", "spans", "dense"]),
    band=st.sampled_from([Band(), Band(None, 0), Band(8, 0)]),
    bias_dtype=st.sampled_from([None, None, "bfloat16", "float32"]),
    capability=st.sampled_from([(9, 0), (8, 0), (8, 9), (10, 0), (10, 3)]),
    version=st.sampled_from([91200, 91000]),
)
def test_jax_accepts_every_call_that_we_do_not_refuse(
    length, widths, groups, form, band, bias_dtype, capability, version
):
    band = Band() if form == "dense" else band
    call = Call(None, "bfloat16", *widths, 0.5, None, form, band, bias_dtype)
    kernel = Cudnn(Gpu(capability, version))
    hypothesis.assume(kernel.refusal(call) is None)
    keys = Range(*[shaped(2, dtype="int32")] * 2)
    x = Operands(
        shaped(2, length, 4, widths[0], dtype="bfloat16"),
        *(shaped(2, length, groups, width, dtype="bfloat16") for width in widths),
        bias_dtype and shaped(1, 4, length, length, dtype=bias_dtype),
        shaped(2, 1, length, length, dtype="bool") if form == "dense" else None,
        keys if form in ("lengths", "spans") else None,
    )

    def gradients(x):
        output, lse = kernel.forward(call, x)
        return kernel.backward(call, x, output, lse, jnp.ones_like(output))

    fsdp()  # With its patches, JAX's checks are about the kernel's GPU.
    jax.clear_caches()  # A trace for another GPU would skip them.
    assert jax.tree.map(jnp.shape, jax.eval_shape(gradients, x)) == jax.tree.map(jnp.shape, x[:4])


@pytest.mark.versions
@pytest.mark.parametrize(
    ("capability", "changes", "reason"),
    [
        ((7, 5), {}, "needs Ampere or later"),
        ((9, 0), {"soft_cap": 2.0}, "takes no soft cap"),
        ((9, 0), {"dtype": "float32"}, "needs half precision"),
        ((8, 0), {"width": 256}, "takes no heads of 256"),
        ((9, 0), {"form": "segments"}, "needs too large a workspace for documents"),
    ],
)
def test_refusal_names_what_cudnn_lacks(capability, changes, reason):
    plain = Call(None, "bfloat16", 64, 64, 0.5, None, "band", Band())
    assert Cudnn(Gpu(capability, 91200)).refusal(Call(**vars(plain) | changes)) == reason
