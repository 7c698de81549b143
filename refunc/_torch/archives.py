"""Reading .pt2 archives."""

import re

UNKNOWN_OP = re.compile(r"(?:failed to resolve|Unsupported target type for node.*?|target=)'?(?:torch\.ops\.)([\w.]+)")
