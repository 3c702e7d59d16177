"""Which attention kernel Transformer Engine chose. It says so only in its log."""

import logging

PREFIX = "Running with "


class AttentionLog:
    def __init__(self) -> None:
        self.backend: str | None = None
        logger = logging.getLogger("DotProductAttention")

        def keep_info_on(level: int) -> None:
            """Transformer Engine resets the level each time that it chooses."""
            logging.Logger.setLevel(logger, min(level, logging.INFO))

        logger.setLevel = keep_info_on  # type: ignore[method-assign, assignment]
        keep_info_on(logger.getEffectiveLevel())
        logger.filters = [self._is_news]

    def _is_news(self, record: logging.LogRecord) -> bool:
        """It chooses anew for every shape, which would fill the log."""
        message = record.getMessage()
        if not message.startswith(PREFIX):
            return True
        earlier = self.backend
        self.backend = message.removeprefix(PREFIX)
        return self.backend != earlier
