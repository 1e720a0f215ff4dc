"""`python scripts/explain.py ...` is `ggml-nd explain ...`."""

import sys

from ggml_nd.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["explain", *sys.argv[1:]]))
