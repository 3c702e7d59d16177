"""The peers: TRL 1.20 and verl 0.9.1, both on vLLM 0.26 and with Liger's kernels.

Each runs in a Python environment of its own, where `runner.py` starts its `NAME_side.py`.
`settings.py` has their settings, which are the fastest that we know. Better ones are welcome.
"""

PEERS = ("trl", "verl")
# `verl-async` is verl's colocated loop with partial rollouts.
SIDES = {
    "long": ["trl", "verl"],
    "long-random": ["trl", "verl", "verl-async"],
    "learning": ["trl", "verl", "verl-async"],
    "short": ["trl", "verl"],
}


def peer_of(side: str) -> str | None:
    """Return the peer that runs this side, or None if the side is ours."""
    name = side.partition("-")[0]
    return name if name in PEERS else None
