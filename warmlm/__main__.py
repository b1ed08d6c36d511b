"""`python -m warmlm`."""

import sys

from warmlm.cli import main

sys.exit(main())
