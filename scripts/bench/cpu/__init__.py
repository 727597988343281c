"""The CPU benchmark."""

import os

# For the workers. Taken before Paddle is imported, which would add OMP_NUM_THREADS=1.
ENVIRONMENT = dict(os.environ)
