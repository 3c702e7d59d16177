"""Which prompts have too many tokens, found without rendering or tokenising the many that plainly have not."""

import json
from dataclasses import dataclass

from rocm_rl.data.chat import ChatTemplate, Messages, Tools

MARGIN = 16  # tokens by which a text that was put together may differ from the template's own
MOST_FRAMES = 256
SLOT = "the_content_of_a_message"
Rendered = tuple[Messages | str, Tools]  # messages go through the chat template, and a text goes as it is


@dataclass(frozen=True)
class _Frame:
    """What the template puts around the contents of messages with certain roles."""

    pieces: list[str]
    tokens: int


def _most_tokens(text: str) -> int:
    """A token covers a byte at least, though normalising may lengthen what is not ASCII."""
    return len(text) if text.isascii() else 2 * len(text.encode()) - len(text)


class LengthCheck:
    def __init__(self, template: ChatTemplate, max_tokens: int) -> None:
        self.template = template
        self.max_tokens = max_tokens
        self._frames: dict[tuple[str, ...], _Frame | None] = {}

    def _frame(self, messages: Messages, tools: Tools) -> _Frame | None:
        """None where the template may rewrite the messages, as it does an assistant's."""
        if any(len(message) > 2 or message["role"] not in ("system", "user") for message in messages):
            return None
        key = (json.dumps(tools, default=str) if tools else "", *(message["role"] for message in messages))
        if key not in self._frames and len(self._frames) < MOST_FRAMES:
            pieces = self.template.opening([message | {"content": SLOT} for message in messages], tools).split(SLOT)
            frame = _Frame(pieces, sum(self.template.count_tokens(pieces, add_special_tokens=False)))
            self._frames[key] = frame if len(pieces) == len(messages) + 1 else None
        return self._frames.get(key)

    def text_to_count(self, prompt: Messages | str, tools: Tools) -> str | None:
        """None if it is surely short enough. Raises `CannotRender`."""
        if isinstance(prompt, str):
            return prompt if _most_tokens(prompt) + MARGIN > self.max_tokens else None
        frame = self._frame(prompt, tools)
        if not frame:
            return self.text_to_count(self.template.opening(prompt, tools), [])
        contents = [message["content"] for message in prompt]
        if frame.tokens + sum(map(_most_tokens, contents)) + MARGIN <= self.max_tokens:
            return None
        if any(content != content.strip() for content in contents):  # some templates trim it
            return self.template.opening(prompt, tools)
        return "".join(piece + content for piece, content in zip(frame.pieces, [*contents, ""], strict=True))

    def too_long(self, prompts: list[Rendered], texts: list[str], add_special_tokens: bool) -> list[bool]:
        """`texts` come from `text_to_count`. Near the limit, the template's own text decides."""
        counts = self.template.count_tokens(texts, add_special_tokens)
        for place, (prompt, tools) in enumerate(prompts):
            if not isinstance(prompt, str) and abs(counts[place] - self.max_tokens) <= MARGIN:
                counts[place] = len(self.template.encode(self.template.opening(prompt, tools)))
        return [count > self.max_tokens for count in counts]
