"""Notices that a running engine has loaded other weights.

SGLang then empties its own tiers, but tells a storage back end nothing and goes on using the same page hashes.
"""

import functools
from typing import Any

from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager
from sglang.srt.runtime_context import get_context, get_serving

from tierkv.errors import ConfigError

_EVERY_UPDATE = "_observe_weight_load"  # Each kind of update calls this before it writes a weight.
_OUR_MARK = "tierkv.weight_update"
_MARKS = (_OUR_MARK, "model_runner.update_model_fields", "scheduler.weight_version")


def watch_weights() -> None:
    """Makes every update leave a mark in SGLang's log of overrides, which outlives a detached back end."""
    original = getattr(SchedulerWeightUpdaterManager, _EVERY_UPDATE, None)
    if original is None:
        raise ConfigError("tierkv cannot see weight updates in this version of SGLang. Use SGLang 1.0.1.")
    if hasattr(original, "marks_for_tierkv"):
        return

    @functools.wraps(original)
    def marking(*args: Any, **kwargs: Any) -> Any:
        if not weights_changed():
            get_context().override(_OUR_MARK, weight_version=get_serving().weight_version)
        return original(*args, **kwargs)

    vars(marking)["marks_for_tierkv"] = True
    setattr(SchedulerWeightUpdaterManager, _EVERY_UPDATE, marking)


def weights_changed() -> bool:
    return any(source in _MARKS for source, _ in get_context().overrides_log())
