"""A pytest plugin for `--device cuda`, which runs the tests that are marked for it with their tensors on a GPU.

    @pytest.mark.each_device    runs in both lanes. In the CUDA lane, new tensors are on cuda by default.
    @pytest.mark.cpu            takes one test of such a file out of the CUDA lane.
    @pytest.mark.cuda           runs only in the CUDA lane, and moves its tensors itself, as users do.

Where torch finds no GPU, pytest starts again on the null GPU.
"""

import os
import re
import sys
import warnings

import pytest
import torch
from null_gpu import launch

_HAS_CUDA_TESTS = r"mark\.(each_device|cuda)\b|from implementations import"  # That file marks the kernels' cases.
_WHY_NO_CUDA = pytest.StashKey[str]()


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cpu", "cuda"], default="cpu", help="cuda: a GPU, or else the null GPU")
    parser.addoption("--require-device", action="store_true", help="fail, and do not skip, without that device")
    parser.addoption("--shard", default="1/1", metavar="K/N", help="run every Nth test, from the Kth on")


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config):
    if config.getoption("--device") == "cpu" or torch.cuda.is_available():
        return None
    try:
        return launch.run(["-m", "pytest", *config.invocation_params.args])
    except launch.UnavailableError as error:
        if config.getoption("--require-device"):
            print(f"There is no GPU, and {error}", file=sys.stderr)
            return pytest.ExitCode.USAGE_ERROR
    return None


def pytest_configure(config):
    if config.getoption("--device") == "cpu":
        return
    os.environ["USE_HUB_KERNELS"] = "NO"  # Where it finds a GPU, transformers would download kernels for it.
    if launch.is_loaded():
        from null_gpu import ops

        ops.install()
    if torch.cuda.is_available():
        # The tests' fp32 is to be as exact as the CPU's.
        torch.backends.cudnn.allow_tf32 = False
        _make_tensors_on("cuda")  # Before collection, for the constants of test files.
        return
    try:
        launch.build()
    except launch.UnavailableError as error:
        config.stash[_WHY_NO_CUDA] = f"there is no GPU, and {error}"


def pytest_report_header(config):
    if config.getoption("--device") == "cuda":
        return f"device: {config.stash.get(_WHY_NO_CUDA, None) or torch.cuda.get_device_name()}"
    return None


def pytest_ignore_collect(collection_path, config):
    """The CUDA lane does not import the other files, whose libraries a GPU's machine may lack."""
    if config.getoption("--device") == "cuda" and collection_path.match("test_*.py"):
        return not re.search(_HAS_CUDA_TESTS, collection_path.read_text(encoding="utf-8")) or None
    return None


def pytest_collection_modifyitems(config, items):
    def is_in_lane(item):
        if config.getoption("--device") == "cpu":
            return not item.get_closest_marker("cuda")
        is_marked = item.get_closest_marker("cuda") or item.get_closest_marker("each_device")
        return is_marked and not item.get_closest_marker("cpu")

    config.hook.pytest_deselected(items=[item for item in items if not is_in_lane(item)])
    shard, shards = map(int, config.getoption("--shard").split("/"))
    items[:] = list(filter(is_in_lane, items))[shard - 1 :: shards]
    if _WHY_NO_CUDA in config.stash:
        for item in items:
            item.add_marker(pytest.mark.skip(reason=config.stash[_WHY_NO_CUDA]))


@pytest.fixture(scope="session")
def device(request):
    """The lane's type of device."""
    return request.config.getoption("--device")


@pytest.fixture(autouse=True)
def _default_device(request, device):
    if device == "cuda":
        _make_tensors_on("cpu" if request.node.get_closest_marker("cuda") else "cuda")


@pytest.fixture(autouse=True, scope="module")
def _large_tiles(request):
    """Triton's interpreter pays for each program. The kernels' own tests keep a GPU's tiles."""
    if not launch.is_loaded() or "kernels" in request.path.parts:
        yield
        return
    from ampfx.kernels.runtime import _tiles

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_tiles, "_TILE", 32 * _tiles._TILE)
        _tiles.tiles_of.cache_clear()
        yield
    _tiles.tiles_of.cache_clear()


def _make_tensors_on(device):
    """`torch.set_default_device` would add a function mode, under which ampfx takes other paths than in users' code."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It is deprecated in favour of that.
        torch.set_default_tensor_type(torch.cuda.FloatTensor if device == "cuda" else torch.FloatTensor)
