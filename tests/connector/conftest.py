import warnings

import pytest

from tierkv.connector.transformers import UncachedWarning, wrap


@pytest.fixture
def wrapped():
    """Wraps models, closes them afterwards, and makes a fall back to no cache an error unless a test expects it."""
    connectors = []

    def wrap_model(model, path=None, **options):
        connectors.append(wrap(model, path, **{"block_tokens": 4, "host": "64MiB"} | options).tierkv)
        return model

    with warnings.catch_warnings():
        warnings.simplefilter("error", UncachedWarning)
        yield wrap_model
    for connector in connectors:
        connector.close()
