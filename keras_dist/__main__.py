"""`python -m keras_dist`."""

import sys

from keras_dist.tools.cli import main

sys.exit(main())
