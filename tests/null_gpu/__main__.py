"""Run a script on the null GPU: python tests/null_gpu examples/digits_cnn.py --device cuda"""

# ruff: noqa: E402
import runpy
import sys
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parents[1])

from null_gpu import launch

if len(sys.argv) < 2 or not Path(sys.argv[1]).is_file():
    raise SystemExit(__doc__)
if not launch.is_loaded():
    try:
        raise SystemExit(launch.run(sys.argv))
    except launch.UnavailableError as error:
        raise SystemExit(str(error)) from None

from null_gpu import ops

ops.install()
sys.argv = sys.argv[1:]
sys.path.insert(0, str(Path(sys.argv[0]).resolve().parent))
runpy.run_path(sys.argv[0], run_name="__main__")
