"""What a process that does nothing but serve a cache sets for itself."""

import contextlib
import resource
import sys

_SWITCH_SECONDS = 0.0005  # A lookup may have to wait this long for a thread that is moving blocks.


def prepare_to_serve() -> None:
    sys.setswitchinterval(_SWITCH_SECONDS)
    with contextlib.suppress(ValueError, OSError):
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
