"""`python -m dynamo_mm.gpu_check`."""

import sys

from dynamo_mm.bench.gpu_check.command import main

if __name__ == "__main__":
    sys.exit(main())
