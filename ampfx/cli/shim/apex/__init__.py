"""What `import apex` finds under `ampfx run`, which puts this file's parent folder first on the path."""

from ampfx.cli._run import stand_in_for_apex

stand_in_for_apex()
