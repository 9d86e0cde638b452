import signal
import subprocess
import sys
import threading

import numba
import pytest
import torch

from tierkv import ConfigError, KVStore, Layout
from tierkv.native.jit import compiled, try_compiling, usleep


def test_a_loop_runs_though_numbas_cache_is_damaged(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))

    def double(number):
        return 2 * number

    assert compiled(double)(2) == 4
    (index,) = tmp_path.rglob("*.nbi")
    index.write_bytes(b"garbled")
    assert compiled(double)(3) == 6


def test_a_loop_that_cannot_be_compiled_is_logged_and_not_raised(caplog):
    def untypable():
        return object()

    assert try_compiling(numba.njit, "i8()", untypable) is None
    assert "untypable" in caplog.text


def test_with_numba_switched_off_a_folder_is_refused_by_name_and_left_whole(tmp_path, monkeypatch):
    layout, tokens = Layout("m", 1, 1, 8, "float16", block_tokens=16), list(range(32))
    kv = torch.randn(1, 2, 32, 1, 8, dtype=torch.float16)
    with KVStore(layout, tmp_path / "used", host="1MiB") as store:
        store.put(tokens, kv)
    with monkeypatch.context() as patch:
        patch.setattr(numba.config, "DISABLE_JIT", 1)
        for name in ("used", "new"):
            with pytest.raises(ConfigError, match="NUMBA_DISABLE_JIT"):
                KVStore(layout, tmp_path / name, host="1MiB")
    with KVStore(layout, tmp_path / "used", host="1MiB") as store:
        assert torch.equal(store.get(tokens), kv)


def test_an_exception_from_a_signal_handler_is_not_taken_for_a_damaged_cache():
    @compiled
    def wait_for_signal(microseconds):
        usleep(microseconds)

    def time_out(*_):
        raise TimeoutError

    wait_for_signal(0)
    before = signal.signal(signal.SIGUSR1, time_out)
    sender = threading.Timer(0.05, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1))
    try:
        with pytest.raises(TimeoutError):  # noqa: PT012
            sender.start()
            wait_for_signal(30_000_000)
    finally:
        sender.join()
        signal.signal(signal.SIGUSR1, before)


def test_a_change_to_a_loop_that_another_calls_is_not_hidden_by_the_cache(tmp_path):
    (tmp_path / "outer.py").write_text(
        "from tierkv.native.jit import compiled\nfrom called import value\nprint(compiled(lambda: value())())"
    )
    for value in (1, 22):
        (tmp_path / "called.py").write_text(f"from tierkv.native.jit import inner\nvalue = inner(lambda: {value})")
        assert subprocess.check_output([sys.executable, tmp_path / "outer.py"], text=True) == f"{value}\n"
