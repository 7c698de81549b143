"""refunc beside torch, in one run. It prints the tables of notes/performance.md, which has the method."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from aot import aot
from export import exporting
from functionalize import functionalizing
from legalize import legalizing
from lowering import lowering
from measure import main
from reinplacing import reinplacing

if __name__ == "__main__":
    main(__doc__, exporting, lowering, aot, legalizing, functionalizing, reinplacing)
