"""Which attention kernel Transformer Engine chose. It says so only in its log."""

import logging

PREFIX = "Running with "


class AttentionLog(logging.Handler):
    """Make it after the model: each of TE's attention modules resets the logger's level."""

    def __init__(self) -> None:
        super().__init__()
        self.backend: str | None = None
        logger = logging.getLogger("DotProductAttention")
        logger.setLevel(min(logger.getEffectiveLevel(), logging.INFO))
        logger.addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()).startswith(PREFIX):
            self.backend = message.removeprefix(PREFIX)
