"""`python -m dynamo_mm` is the `dynamo-mm` command, in a clone that is not installed."""

import sys

from dynamo_mm.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
