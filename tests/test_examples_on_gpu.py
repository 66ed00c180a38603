"""The examples train on cuda through the Triton kernels, and follow the CPU's fp32. A fallback's warning fails them."""

import pytest

pytestmark = pytest.mark.cuda
every_mode = pytest.mark.parametrize(("level", "dtype"), [(l, d) for l in ("O1", "O2") for d in ("bf16", "fp16")])  # noqa: E741


@every_mode
def test_the_digits_cnn(level, dtype):
    pytest.importorskip("sklearn")
    import digits_cnn

    want, got = digits_cnn.train(None, epochs=1), digits_cnn.train(level, dtype, "cuda", epochs=1, overflows=False)
    assert want.losses[-1] < want.losses[0] / 2
    assert not got.skipped
    assert got.losses == pytest.approx(want.losses, rel=0.02)


@every_mode
def test_the_small_llama(level, dtype):
    pytest.importorskip("transformers")
    import small_llama

    model, batches = small_llama.build(), small_llama.make_batches(steps=4, batch=2)
    want, got = small_llama.train(model, batches), small_llama.train(model, batches.cuda(), level, dtype)
    assert (got.skipped, got.kernels) == (0, ["Triton"])
    assert got.losses == pytest.approx(want.losses, abs=(want.losses[0] - want.losses[-1]) / 50)
