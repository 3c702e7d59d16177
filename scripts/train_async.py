"""`rocm-rl train --async`, under the name that Miles and slime use."""

import sys

from rocm_rl.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", "--async", *sys.argv[1:]]))
