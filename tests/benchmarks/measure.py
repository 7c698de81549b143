"""What the benchmarks share: the models, the clock and the command line."""

import argparse
import gc
import os
import platform
import time
import warnings
from pathlib import Path

import tables
import torch
import transformers
from cases.architectures import DEEP, SHALLOW

ROOT = Path(__file__).parents[2]
MODELS = {
    "llama, 8 layers": SHALLOW["llama"].having(num_hidden_layers=8),
    "bert, 12 layers": DEEP["bert, 12 layers"].having(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0),
    "resnet, 50 layers": DEEP["resnet, 50 layers"],
}
SIZES = {"static": False, "dynamic": True}


def timed(function, *args, **kwargs):
    """CPU seconds, and the result."""
    gc.collect()
    start = time.process_time()
    result = function(*args, **kwargs)
    return time.process_time() - start, result


def paste(path, new_tables):
    text = tables.pasted(path.read_text(encoding="utf-8"), new_tables)
    path.write_text(text, encoding="utf-8")
    return text


def main(description, *parts):
    """Each part is a function of the number of rounds, and prints its tables."""
    by_name = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", choices=by_name, action="append", help="run this part; may be repeated")
    parser.add_argument("--rounds", type=int, default=3, help="how many timings each median is taken of")
    parser.add_argument("--write", action="store_true", help="update notes/performance.md and the README")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    warnings.simplefilter("ignore")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler would print two lines for each cell of a table.
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    print(f"torch {torch.__version__}, Python {platform.python_version()}, {platform.machine()}")
    for name in options.only or by_name:
        by_name[name](options.rounds)
    if options.write:
        page = paste(ROOT / "notes" / "performance.md", tables.PRINTED)
        paste(ROOT / "README.md", [tables.headline_table(page)])
