import sys

from rnnx._cli.main import main

sys.exit(main())
