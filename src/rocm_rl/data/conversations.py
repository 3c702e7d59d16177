"""A conversation as one token sequence, of which the assistant's turns are trained.

The turns are joined as in an episode. So each keeps its reasoning, which a template drops from earlier turns.
"""

from functools import cached_property

from rocm_rl.data.chat import MARK, CannotRender, ChatTemplate, Message, Messages, Tools

QUESTION = {"role": "user", "content": "?"}


class Conversations:
    def __init__(self, template: ChatTemplate, stops: tuple[int, ...]) -> None:
        """`stops` are the tokens at which the model's sampling ends."""
        self.template = template
        self.stops = stops

    @cached_property
    def _closing(self) -> str:
        """What the template puts after an assistant's turn. GLM's puts nothing: the next role's token ends the turn."""
        return self.template.closed([QUESTION, {"role": "assistant", "content": MARK}]).partition(MARK)[2]

    @cached_property
    def _opening(self) -> list[int]:
        return self.template.encode(self.template.opening([QUESTION]))

    def _turn(self, message: Message) -> tuple[int, list[int]]:
        """How many tokens of the generation prompt it replaces, as where that opens a think block; and its own."""
        whole = self.template.encode(self.template.closed([QUESTION, message]).removesuffix(self._closing))
        shared = len(self._opening)
        while whole[:shared] != self._opening[:shared]:
            shared -= 1
        return len(self._opening) - shared, whole[shared:]

    def _after_turn(self, following: Messages) -> list[int]:
        """The token that ends a turn, and all up to the next turn."""
        tokens = self.template.encode_between_turns(self.template.between_turns(following))
        if self._closing.strip() or tokens[0] in self.stops:
            return tokens
        return [self.template.tokenizer.eos_token_id, *tokens]

    def encode(self, messages: Messages, tools: Tools) -> tuple[list[int], list[int]]:
        """The tokens, and their loss mask. A message with `step_loss_mask: 0` is not trained."""
        turns = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
        if not turns or not turns[0]:
            raise CannotRender("a conversation needs a message of the assistant, and another before it")
        tokens = self.template.encode(self.template.opening(messages[: turns[0]], tools))
        mask = [0] * len(tokens)
        for place, following in zip(turns, [*turns[1:], None], strict=True):
            replaced, turn = self._turn(messages[place])
            del tokens[len(tokens) - replaced :], mask[len(mask) - replaced :]
            between = messages[place + 1 : following]
            end, *rest = self._after_turn(between if following else between or [QUESTION])
            trained = int(messages[place].get("step_loss_mask") != 0)
            tokens += [*turn, end]
            mask += [trained] * (len(turn) + 1)
            if following:
                tokens += rest
                mask += [0] * len(rest)
        return tokens, mask
