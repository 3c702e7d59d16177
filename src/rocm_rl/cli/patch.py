"""rocm-rl patch: fix SGLang's rope handling for GLM-4.7-Flash (plain-rope-tagged-yarn). Safe to repeat."""

import argparse
from pathlib import Path

from rocm_rl.errors import RunError
from rocm_rl.rocm import sglang_rope


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser("rocm-rl patch", description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, help="a deepseek_v2.py (default: the installed SGLang's)")
    try:
        print(sglang_rope.apply(parser.parse_args(argv).file))
    except (ValueError, OSError) as error:
        raise RunError(str(error)) from None
    return 0
