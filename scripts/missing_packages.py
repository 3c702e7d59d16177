"""For setup.sh: what this Python's GPU stack lacks.

Standard library only, on Python 3.10 and later.

With no option, prints the missing packages that pip may resolve. --alone prints those that must
come without their dependencies, which name torch or Triton. --pins prints every installed version,
as constraints.
"""

import re
import sys
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ALONE = {"megatron-core": "0.16.1", "fla-core": "0.5.0", "flash-linear-attention": "0.5.0"}
TOOLS = ["nox", "pytest", "pytest-timeout", "hypothesis", "tensorboardX", "wandb", "peft"]


def canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def main(option: str) -> list[str]:
    # Reversed, so that the first on the path wins.
    installed = {
        canonical(one.name): one.version
        for one in reversed(list(metadata.distributions()))
        if one.name
    }
    if option == "--pins":
        return [
            f"{name}=={version}"
            for name, version in installed.items()
            if re.fullmatch(r"\d[\w.+]*", version)
        ]
    if option == "--alone":
        # The trainer is written against one Megatron. It is pure Python, so ours only shadows an
        # image's in .venv.
        megatron = installed.get("megatron-core", "").partition("+")[0] == ALONE["megatron-core"]
        fla = installed.keys() & {"fla-core", "flash-linear-attention"}
        return [
            f"{name}=={pin}"
            for name, pin in ALONE.items()
            if not (megatron if "megatron" in name else fla)
        ]
    block = re.search(
        r"^dependencies = \[(.*?)^\]",
        (ROOT / "pyproject.toml").read_text(),
        re.DOTALL | re.MULTILINE,
    )
    wanted = [*re.findall(r'"(.+)"', block[1] if block else ""), *TOOLS]
    return [
        one for one in wanted if canonical(re.split(r"[<>=\[]", one)[0]) not in {*installed, *ALONE}
    ]


if __name__ == "__main__":
    for line in main("".join(sys.argv[1:])):
        print(line)
