"""Run a script on the null GPU: python tests/null_gpu examples/digits_cnn.py --device cuda

With --no-numbers before the script, nothing is computed, which leaves the host's own time.
"""

# ruff: noqa: E402
import runpy
import sys
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parents[1])

from null_gpu import launch

has_numbers = sys.argv[1:2] != ["--no-numbers"]
script = sys.argv[1 if has_numbers else 2 :]
if not script or not Path(script[0]).is_file():
    raise SystemExit(__doc__)
if not launch.is_loaded():
    try:
        raise SystemExit(launch.run(sys.argv, interpret=has_numbers))
    except launch.UnavailableError as error:
        raise SystemExit(str(error)) from None

from null_gpu import ops

ops.install()
if not has_numbers:
    ops.uninstall()
sys.argv = script
sys.path.insert(0, str(Path(sys.argv[0]).resolve().parent))
runpy.run_path(sys.argv[0], run_name="__main__")
