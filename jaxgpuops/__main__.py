"""`python -m jaxgpuops`."""

import sys

from jaxgpuops.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
