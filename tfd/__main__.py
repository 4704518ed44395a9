"""`python -m tfd` is the `tfd` command."""

import sys

from tfd.cli import main

if __name__ == "__main__":
    sys.exit(main())
