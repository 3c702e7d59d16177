"""Keys and tokens in a command, so that they stay out of whatever is printed or stored."""

import json
import re
from collections.abc import Iterable

VARIABLE = r"(?i:\b\w*(?:_KEY|_TOKEN|_SECRET|_PASSWORD))"
FLAG = r"--(?:[\w-]*(?:api|wandb)[-_]key|[\w-]*(?:hf|auth|access)[-_]token)"
PATTERNS = (
    rf"{FLAG}[=\0]([^\0]+)",
    rf"\0{VARIABLE}=([^\0]+)",
    rf'"{VARIABLE}"\s*:\s*"([^"]+)"',
    r"://[^/\0:@]+:([^/\0@]+)@",
)
HIDDEN, SHORTEST = "HIDDEN", 4


def secrets_in(words: Iterable[str]) -> list[str]:
    text = "\0" + "\0".join(words)
    return [value for pattern in PATTERNS for value in re.findall(pattern, text) if len(value) >= SHORTEST]


def without(secrets: list[str], text: str) -> str:
    for secret in secrets:
        text = text.replace(secret, HIDDEN).replace(json.dumps(secret, ensure_ascii=False)[1:-1], HIDDEN)
    return text
