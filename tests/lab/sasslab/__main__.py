"""Runs sasslab from a shell: `PYTHONPATH=tests/lab python -m sasslab --help`."""

import sys

from sasslab import main

sys.exit(main())
