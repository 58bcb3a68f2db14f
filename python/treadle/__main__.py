"""The `treadle` command."""

import os
import signal
import sys

from treadle import _native


def main() -> int:
    # Python's own handler would run only after the command had returned.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.run_command_line([b"treadle", *map(os.fsencode, sys.argv[1:])])


if __name__ == "__main__":
    sys.exit(main())
