"""`rocm-rl train`, under the name that Miles and slime use."""

import sys

from rocm_rl.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
