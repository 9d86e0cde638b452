"""Prefix caching for `generate` in Hugging Face transformers: `model = wrap(model, "cache/")`."""

from importlib.util import find_spec

if find_spec("transformers") is None:
    raise ImportError("This connector needs transformers. Install tierkv with its extra: pip install '.[transformers]'")

from tierkv.connector.transformers.connector import Connector, UncachedWarning, Usage, wrap

__all__ = ["Connector", "UncachedWarning", "Usage", "wrap"]
