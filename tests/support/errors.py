"""Errors that strike where none is expected."""


def raise_once(monkeypatch, owner, name, error):
    """Fails the first call that is not given an empty list. Returns a list, which has the error once it is raised."""
    real, raised = getattr(owner, name), []

    def fail(*args, **options):
        if raised or any(type(arg) is list and not arg for arg in args):
            return real(*args, **options)
        raised.append(error)
        raise error

    monkeypatch.setattr(owner, name, fail)
    return raised
