"""`python -m talweg`."""

import sys

from talweg.cli import main

sys.exit(main())
