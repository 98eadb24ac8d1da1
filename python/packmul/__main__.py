"""`python -m packmul`, the same as the `packmul` command."""

import sys

from packmul.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
