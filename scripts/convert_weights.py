#!/usr/bin/env python
"""`pylstm convert`, as a script: convert_weights.py SRC DST [--name ...]."""

import sys

from pylstm.cli import main

if __name__ == "__main__":
    sys.exit(main(["convert", *sys.argv[1:]]))
