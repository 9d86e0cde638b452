"""tierkv's lines in vLLM's log."""

import copy
import logging

_NAME = "vllm.tierkv"


class _Relay(logging.Handler):
    """It looks vLLM's handlers up for each line, since vLLM replaces them when it is configured again."""

    def emit(self, record: logging.LogRecord) -> None:
        if (theirs := logging.getLogger(_NAME)).isEnabledFor(record.levelno):
            record, text = copy.copy(record), record.getMessage()
            # vLLM's usual format names the file and not the logger.
            record.name, record.msg, record.args = _NAME, text if text.startswith("tierkv ") else f"tierkv: {text}", ()
            theirs.handle(record)


def log_through_vllm() -> None:
    """It leaves alone a `tierkv` logger that has been given handlers."""
    ours = logging.getLogger("tierkv")
    if not ours.handlers:
        ours.addHandler(_Relay())
        ours.setLevel(ours.level or logging.DEBUG)  # vLLM's own level then decides.
        ours.propagate = False
