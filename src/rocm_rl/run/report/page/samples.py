"""Prepare sample responses for reading: set their parts apart, and fold what is long."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from rocm_rl.run.report.shown_groups import ShownGroup, spread

STAGES = {1: ["Latest"], 2: ["Early", "Late"], 3: ["Early", "Midway", "Late"]}
# A folded text shows its start, and its end, where the answer usually is.
HEAD_CHARACTERS = 420
HEAD_LINES = 7
TAIL_CHARACTERS = 240
TAIL_LINES = 4
MAX_CUT_CHARACTERS = 100
MIN_FOLDED_CHARACTERS = 80
# These keep the page small. samples.jsonl has more.
MAX_CHARACTERS = 40_000  # of a prompt, or of an episode
MAX_PASSAGES = 40  # of a prompt, or of a transcript
MAX_TRANSCRIPTS = 3
MAX_LABEL_CHARACTERS = 4000
MAX_IMAGES = 16  # of a sample
# A run folder may come from anywhere, so only this becomes an image in the page.
THUMBNAIL = re.compile(r"data:image/jpeg;base64,[A-Za-z0-9+/=]{1,200000}")


@dataclass(frozen=True)
class Passage:
    """A text whose `middle` is folded away. `style` is "trained", "masked" or "plain"."""

    caption: str
    style: str
    head: str
    middle: str = ""
    tail: str = ""
    folded_length: int = 0  # of the middle, before it was shortened


@dataclass(frozen=True)
class Response:
    title: str
    reward: float | None
    facts: list[str]
    transcripts: list[list[Passage]]  # several if an episode's history diverged
    num_transcripts: int = 1  # including those that are not shown
    images: list[str] = field(default_factory=list)  # data URLs of those after the prompt


@dataclass(frozen=True)
class Comparison:
    """One prompt, and the responses to it that stand side by side."""

    title: str
    subtitle: str
    prompt: list[Passage]
    label: Passage | None
    responses: list[Response]
    images: list[str] = field(default_factory=list)  # data URLs of the prompt's


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _shortened(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]}\n[{len(text) - 2 * half:,} characters are not shown]\n{text[-half:]}"


def passage(caption: str, value: Any, style: str = "plain", limit: int = MAX_CHARACTERS) -> Passage:
    text = _as_text(value)
    head = "".join(text[:HEAD_CHARACTERS].splitlines(keepends=True)[:HEAD_LINES])
    tail = "".join(text[-TAIL_CHARACTERS:].splitlines(keepends=True)[-TAIL_LINES:])
    # A line that would be cut in two is folded whole. If it is a long one, only the word is.
    for separator in ("\n", " "):
        if len(head) == HEAD_CHARACTERS and separator in head[-MAX_CUT_CHARACTERS:]:
            head = head[: head.rindex(separator) + 1]
        if len(tail) == TAIL_CHARACTERS and separator in tail[:MAX_CUT_CHARACTERS]:
            tail = tail[tail.index(separator) + 1 :]
    middle = text[len(head) : len(text) - len(tail)]
    if len(middle) < MIN_FOLDED_CHARACTERS:
        return Passage(caption, style, text)
    return Passage(caption, style, head, _shortened(middle, limit), tail, len(middle))


def _passages(parts: list[tuple[str, Any, str]], limit: int) -> list[Passage]:
    """Make a passage of each (caption, text, style). They share `limit` characters."""
    excess = len(parts) - MAX_PASSAGES
    if excess > 0:
        half = MAX_PASSAGES // 2
        parts = [*parts[:half], ("", f"[{excess:,} parts are not shown]", "masked"), *parts[-half:]]
    return [passage(caption, text, style, limit // len(parts)) for caption, text, style in parts]


def _content_text(content: Any) -> str:
    """Return a message's text. A part that is no text, such as an image, is only named."""
    if not isinstance(content, list):
        return _as_text(content or "")
    texts = []
    for part in content:
        if isinstance(part, dict):
            texts.append(_as_text(part.get("text", f"[{part.get('type')}]")))
        else:
            texts.append(_as_text(part))
    return "\n".join(texts)


def _prompt(prompt: Any, is_supervised: bool) -> list[Passage]:
    is_chat = isinstance(prompt, list) and all(isinstance(message, dict) for message in prompt)
    if not is_chat:
        return [passage("Prompt", prompt)]
    parts = []
    for message in prompt:
        role = str(message.get("role"))[:30]
        if is_supervised and role == "assistant":  # the response begins here
            break
        parts.append((f"Prompt · {role}", _content_text(message.get("content")), "plain"))
    return _passages(parts, MAX_CHARACTERS)


def _transcript(segments: list[Any], limit: int) -> list[Passage]:
    parts = []
    for index, (text, is_trained) in enumerate(segments):
        if is_trained:
            parts.append(("The model's turn · trained", text, "trained"))
        elif index == 0:
            parts.append(("The prompt as the model saw it · masked", text, "masked"))
        else:
            parts.append(("Reply · masked", text, "masked"))
    return _passages(parts, limit)


def _facts(row: dict[str, Any]) -> list[str]:
    facts = []
    if "trained_tokens" in row:
        facts.append(f"{row['trained_tokens']:,} tokens")
    episode = row.get("episode")
    if episode:
        facts.append(f"turns: {episode['turns']}")
        facts.append(f"tool errors: {episode['tool_errors']}")
        facts.append(f"ended by: {episode['ended_by'].replace('_', ' ')}")
    elif row.get("status") == "truncated":
        facts.append("cut off at the length limit")
    return facts


def _thumbnails(row: dict[str, Any], in_prompt: bool) -> list[str]:
    stored = row.get("images")
    urls = []
    for image in stored[:MAX_IMAGES] if isinstance(stored, list) else []:
        if not isinstance(image, dict) or image.get("in_prompt") != in_prompt:
            continue
        if THUMBNAIL.fullmatch(str(image.get("thumbnail"))):
            urls.append(image["thumbnail"])
    return urls


def _response(title: str, row: dict[str, Any], is_supervised: bool) -> Response:
    reward = None if is_supervised else row.get("reward")
    stored = row.get("transcripts")
    if not stored:
        return Response(title, reward, _facts(row), [[passage("", row.get("response", ""))]])
    shown = stored[-MAX_TRANSCRIPTS:]
    transcripts = [_transcript(segments, MAX_CHARACTERS // len(shown)) for segments in shown]
    images = _thumbnails(row, in_prompt=False)
    return Response(title, reward, _facts(row), transcripts, len(stored), images)


def _label(row: dict[str, Any]) -> Passage | None:
    label = row.get("label")
    return None if label in ("", None) else passage("Label", label, limit=MAX_LABEL_CHARACTERS)


def training_comparisons(groups: list[ShownGroup], is_supervised: bool) -> list[Comparison]:
    """Return a group's best and worst response from early, midway and late in the run."""
    chosen = spread(groups, len(STAGES))
    comparisons = []
    for stage, group in zip(STAGES.get(len(chosen), []), chosen, strict=True):
        if is_supervised:
            titles = ["Trained on"] * len(group.episodes)
        elif group.rewards_differ:
            titles = ["Best", "Worst"]
        else:
            titles = ["Response", "Another, with the same reward"]
        responses = []
        for title, row in zip(titles, group.episodes, strict=False):
            responses.append(_response(title, row, is_supervised))
        best = group.episodes[0]
        prompt = _prompt(best.get("prompt", ""), is_supervised)
        subtitle = f"rollout {group.rollout:,}"
        images = _thumbnails(best, in_prompt=True)
        comparisons.append(Comparison(stage, subtitle, prompt, _label(best), responses, images))
    return comparisons


def answer_comparisons(answers: list[dict[str, Any]]) -> list[Comparison]:
    """Return the answers of a GSM8K evaluation."""
    comparisons = []
    for row in answers:
        verdict = "Right" if row.get("correct") else "Wrong"
        if row.get("error"):
            verdict = "Error"
        text = passage("", row.get("response") or row.get("error") or "")
        response = Response(verdict, reward=None, facts=[], transcripts=[[text]])
        title = f"Question {row.get('index')}"
        comparisons.append(Comparison(title, "", [], _label(row), [response]))
    return comparisons
