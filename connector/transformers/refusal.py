"""The one way for the connector's parts to say no."""


class UncacheableError(Exception):
    """Why a model or a call cannot be cached safely. The message ends the sentence "... runs uncached, because"."""
