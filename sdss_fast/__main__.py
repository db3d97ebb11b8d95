"""Entry point of `python -m sdss_fast`."""

import sys

from .cli import main

sys.exit(main())
