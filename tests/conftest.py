import collections
import gc
import os

import pytest
import torch

pytest.register_assert_rewrite("kit")
pytest_plugins = ["devices"]

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_collectstart():
    torch.manual_seed(0)  # For the constants of test files.


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        slow = [item for item in items if item.get_closest_marker("slow")]
        config.hook.pytest_deselected(items=slow)
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.fixture(autouse=True, scope="session")
def quick_captures():
    """Spare each of thousands of captures two fixed costs that change no result."""
    with pytest.MonkeyPatch.context() as patch:
        # Dynamo flushes the processor's caches to time its guards for a log.
        patch.setattr("torch._dynamo.guards.profile_guard_manager", lambda *args: 0.0)
        # Importing Lightning sets this. Without a GPU, torch then looks for NVML for every fake tensor.
        patch.delenv("PYTORCH_NVML_BASED_CUDA_CHECK", raising=False)
        yield


@pytest.fixture(autouse=True, scope="module")
def small_heap():
    """Keep the millions of objects that imports and earlier files left out of each later garbage collection."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    yield
    assert not torch.overrides._get_current_function_mode_stack(), "a scope was left entered"


@pytest.fixture
def with_cudnn_attention(monkeypatch):
    """As on an H100, where torch ranks it first, and in a process that has built no plan yet."""
    monkeypatch.setattr("ampfx.kernels.layers.attention._choice._PLANS", collections.defaultdict(set))
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(True)
    yield
    torch.backends.cuda.enable_cudnn_sdp(was_enabled)


@pytest.fixture
def passes_may_crash():
    """For the tests of what a user sees then."""


@pytest.fixture(autouse=True)
def _crashes_in_passes_are_raised(request, monkeypatch):
    """The product goes on without the pass, and a test that ignores warnings would never know."""
    if "passes_may_crash" not in request.fixturenames:
        monkeypatch.setattr("ampfx.passes._pipeline.PassError", lambda name, cause: pytest.fail(f"{name} crashed"))
