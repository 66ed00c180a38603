"""`python -m ampfx`."""

import sys

from ampfx.cli._main import main

if __name__ == "__main__":
    sys.exit(main())
