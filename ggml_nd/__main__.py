import sys

from ggml_nd.cli.main import main

sys.exit(main())
