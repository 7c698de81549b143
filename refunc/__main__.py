import sys

from refunc.tools.cli import main

sys.exit(main())
