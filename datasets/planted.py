"""Write generated photos with small objects planted in them, the truth about each, and a batch of region queries."""

import argparse
from pathlib import Path

from smallobjdb.demos.synthetic import write_planted_dataset
from smallobjdb.errors import Error


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("directory", type=Path, help="where to write pictures/, truth.jsonl and queries.jsonl")
    parser.add_argument("--pictures", type=int, default=60, help="how many photos")
    parser.add_argument("--objects", type=int, default=6, help="how many different objects")
    parser.add_argument("--seed", type=int, default=0, help="another seed gives other scenery and objects")
    try:
        write_planted_dataset(**vars(parser.parse_args()))
    except (Error, OSError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
