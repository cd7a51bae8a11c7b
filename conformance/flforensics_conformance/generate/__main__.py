"""Write the vectors."""

import argparse
import importlib
from pathlib import Path

from flforensics_conformance.generate.writer import remove_unused, write_level
from flforensics_conformance.suite import VECTORS
from flforensics_conformance.vector import LEVELS


def main() -> None:
    parser = argparse.ArgumentParser(f"python -m {__package__}", description=__doc__)
    parser.add_argument("--level", action="append", choices=LEVELS, help="default: all")
    parser.add_argument("out", nargs="?", type=Path, default=VECTORS)
    options = parser.parse_args()
    for level in options.level or LEVELS:
        vectors = list(importlib.import_module(f"{__package__}.{level}").vectors())
        write_level(options.out, level, vectors)
        negative = sum(vector.negative for vector in vectors)
        print(f"{level}: {len(vectors) - negative} positive, {negative} negative")
    remove_unused(options.out)


if __name__ == "__main__":
    main()
