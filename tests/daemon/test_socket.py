"""`tierkv serve --socket`, its clients, and the commands on a running cache."""

import contextlib
import json
import os
import socket
import threading

import pytest
import torch

from tests.daemon.test_engines import Replica
from tests.support.audit import audit_idle
from tests.support.kv import HYBRID, LAYOUT, load, put, sequence
from tests.support.service import KEYS, serving, with_keys
from tests.support.waiting import Gate, wait_for
from tierkv import ConfigError, InputError, ServiceError, connect
from tierkv.cli.main import main
from tierkv.daemon import pool, store
from tierkv.daemon.calls import Calls
from tierkv.daemon.channel import VERSION, Channel
from tierkv.keys import digest, salt_tenant
from tierkv.sizes import MIB

A, B = sequence("a", 5), sequence("b", 3)


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def command(*words, fails=False):
        status, printed = main(list(map(str, words))), capsys.readouterr()
        assert status == (2 if fails else 0), printed.err
        return printed.err if fails else printed.out

    return command


def test_the_socket_and_http_have_the_same_blocks_and_pages(served):
    with connect(served.unix, HYBRID, timeout=60) as mapped:
        put(mapped, A, tenant="t", media={3: "cat"})
        put(served.connect(HYBRID), B)
        assert (load(served.connect(HYBRID), A, tenant="t", media={3: "cat"}).tokens, load(mapped, B).tokens) == (
            20,
            12,
        )
        pages = [torch.full((128,), number, dtype=torch.bfloat16) for number in range(3)]
        assert mapped.put_pages(0, ["x", "y"], pages[1:]) == 2
        assert (mapped.has_pages(0, ["y", "z"]), mapped.get_pages(0, ["y"], pages[:1])) == ([True, False], 1)
        assert torch.equal(pages[0], pages[2])


def test_no_kv_crosses_the_socket(served, monkeypatch):
    sent, queue = [], Channel.queue
    monkeypatch.setattr(Channel, "queue", lambda self, message: (queue(self, message), sent.append(len(self.unsent))))
    layout = type(LAYOUT)("wide", layers=8, kv_heads=8, head_dim=64, block_tokens=4)
    with connect(served.unix, layout, timeout=60) as mapped:
        assert (put(mapped, A), load(mapped, A).tokens) == (20, 20)
    assert 0 < sum(sent) < layout.block_bytes / 10


def test_the_socket_is_its_owners_unless_told_and_takes_no_living_ones_place(served, tmp_path):
    assert served.socket.stat().st_mode & 0o777 == 0o600
    (tmp_path / "file").write_text("kept")
    for place, cause in ((served.socket, "Another process is listening"), (tmp_path / "file", "Cannot listen")):
        with pytest.raises(ConfigError, match=cause), serving(socket=str(place)):
            pass
    with serving(socket=str(tmp_path / "run" / "s"), socket_mode="660"):
        assert [(tmp_path / name).stat().st_mode & 0o777 for name in ("run/s", "run")] == [0o660, 0o750]
    assert ((tmp_path / "file").read_text(), (tmp_path / "run" / "s").exists()) == ("kept", False)
    for settings, cause in (({"socket_mode": "777"}, "socket_mode"), ({"gpu": "1MiB"}, "Leave gpu")):
        with pytest.raises(ConfigError, match=cause), serving(socket="s", **settings):
            pass


def test_nonsense_ends_only_its_own_connection(served):
    with contextlib.closing(Channel.open(served.socket)) as channel:
        with pytest.raises(ConfigError, match="version"):
            channel.call(60, "hello", VERSION + 1)
        channel.call(60, "hello", VERSION, None, {})
        for name in ("explode", "_end"):
            with pytest.raises(InputError, match="no call"):
                channel.call(60, name)
    for data in (b"GET / HTTP/1.1\r\n\r\n", b"\x01\0\0\0{", b"\x02\0\0\0[]", b'\x0e\0\0\0[1,"hello",1]  '):
        with contextlib.closing(Channel.open(served.socket)) as channel:
            channel.socket.sendall(data)
            assert channel.socket.recv(100) == b""
    with connect(served.unix, LAYOUT, timeout=60) as mapped:
        assert put(mapped, A) == 20


def test_a_layout_or_a_key_that_cannot_work_is_refused_at_once(served):
    with pytest.raises(ConfigError, match="max_block"):
        connect(served.unix, type(LAYOUT)("huge", layers=80, kv_heads=8, head_dim=128))
    with pytest.raises(ConfigError, match="no api_key"):
        connect(served.unix, LAYOUT, api_key="key")
    with pytest.raises(ConfigError, match="names no socket"):
        connect("unix://", LAYOUT)


def test_a_client_misses_while_its_daemon_is_gone_or_silent_and_takes_up_with_the_next(tmp_path, monkeypatch):
    settings = {"socket": str(tmp_path / "s"), "path": tmp_path / "cache", "disk": "64MiB"}
    with connect(f"unix://{tmp_path}/s", LAYOUT, timeout=60) as mapped:
        with serving(**settings):
            put(mapped, A)
            memory = mapped._pool._memory
        assert (put(mapped, B), load(mapped, A).tokens, mapped.lookup(A).tokens) == (0, 0, 0)
        with pytest.raises(ServiceError):
            mapped.flush()
        wait_for(lambda: memory.arena is None)
        with serving(**settings):
            assert load(mapped, A).by_tier["disk"] == 20
            monkeypatch.setattr(pool, "REST_SECONDS", 600)
            mapped._pool.timeout, gate = 0.01, Gate(monkeypatch, Calls, "lookup")
            assert (mapped.lookup(A).tokens, mapped._pool.is_resting, load(mapped, A).tokens) == (0, True, 0)
            gate.open()


@pytest.mark.parametrize("is_put", [False, True])
def test_a_stalled_clients_room_goes_to_no_one_else_and_a_failed_one_gives_it_back(tmp_path, monkeypatch, is_put):
    with (
        serving(socket=str(tmp_path / "s"), host=5 * LAYOUT.block_bytes) as service,
        connect(f"unix://{tmp_path}/s", LAYOUT, timeout=60) as mapped,
    ):
        if not is_put:
            put(mapped, A)
        with monkeypatch.context() as patch:
            gate, found = Gate(patch, store, "copy_lent"), []
            stalled = threading.Thread(
                target=lambda: found.append(put(mapped, A) if is_put else load(mapped, A).tokens)
            )
            stalled.start()
            gate.wait_for_arrival()
            assert put(service.connect(LAYOUT), B, timeout=0) == 0
            gate.open()
            stalled.join()
        assert (found, load(mapped, A).tokens) == ([20], 20)
        monkeypatch.setattr(store, "copy_lent", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            put(mapped, B) if is_put else load(mapped, A)
        wait_for(lambda: not any(service.hub.core.directory.index.holds))
        audit_idle(service.hub.store)
        assert mapped.lookup(B).tokens == 0


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_keeps_none_of_its_parents_connections(served):
    with connect(served.unix, LAYOUT, timeout=60) as mapped:
        put(mapped, A)
        ours, theirs = socket.socketpair()
        if not (child := os.fork()):
            theirs.send(b"%d" % sum(channel.socket.fileno() >= 0 for channel, _ in mapped._pool._idle))
            os._exit(0)
        with ours, theirs:
            assert (ours.recv(1), os.waitpid(child, 0)[1], load(mapped, A).tokens) == (b"0", 0, 20)


@pytest.fixture(params=["folder", "replica", "socket", "unix", "url"])
def reached(request, cpu, daemons, tmp_path):
    """What to give a command, and a client of that cache."""
    with contextlib.ExitStack() as stack:
        if request.param in ("folder", "replica"):
            stack.enter_context(Replica(cpu, root := tmp_path / "cache", disk="64MiB"))
            where, url = root if request.param == "folder" else root / "replica-0", f"unix://{root}/tierkv.sock"
        else:
            served = request.getfixturevalue("served")
            where, url = getattr(served, request.param), served.unix
        yield where, stack.enter_context(connect(url, LAYOUT, timeout=60))


def test_a_salt_with_a_clients_part_is_explained_as_the_connector_stored_it(reached, run, tmp_path):
    where, client = reached
    put(client, A, tenant=digest("cache_salt", "acme").hex(), adapter=digest("within", "ann").hex())
    (tmp_path / "ids.json").write_text(json.dumps(A[:8] + B))
    asked = "explain", where, "ids.json", "--model", LAYOUT.model, "--cache-salt"
    assert "token 8: the next block differs" in run(*asked, "acme:tierkv:ann")
    assert all("token 8" not in run(*asked, other) for other in ("acme", "acme:tierkv:bob"))


def test_each_command_works_by_folder_socket_and_url(reached, run, tmp_path):
    where, client = reached
    for tenant in ("plain", salt_tenant("acme"), salt_tenant("globex")):
        put(client, A, tenant=tenant)
    put(client, B)
    client.pin(B, pin_id="kept")
    (tmp_path / "ids.json").write_text(json.dumps(A[:8] + B))
    asked = "explain", where, "ids.json", "--model", LAYOUT.model
    assert "token 8: the next block differs" in run(*asked, "--cache-salt", "acme")
    assert "kept" in run("pins", where)
    assert "5 blocks" in run("export", where, "acme.kv", "--cache-salt", "acme")
    assert "2 blocks" in run("export", where, "head.kv", "--prompt", "ids.json", "--tenant", "plain")
    assert "no such blocks" in run("export", where, "none.kv", "--tenant", "nobody", fails=True)
    assert sorted(path.name for path in tmp_path.glob("*.*") if path.suffix != ".json") == ["acme.kv", "head.kv"]

    assert "Say what to delete" in run("delete", where, fails=True)
    assert "nothing was deleted" in run("delete", where, "--cache-salt", "plain")
    assert [run("delete", where, *flags) for flags in (("--tenant", "acme"), ("--cache-salt", "globex"))] == [
        "Deleted 5 blocks.\n"
    ] * 2
    assert "was deleted" in run(*asked, "--cache-salt", "acme")
    run("resize", where, "--disk", "16MiB")
    (stats,) = json.loads(run("stats", where, "--flush", "--json")).values()
    assert (stats["tiers"]["disk"]["blocks"], 8 * MIB < stats["tiers"]["disk"]["capacity_bytes"] < 16 * MIB) == (
        8,
        True,
    )
    assert json.loads(run("delete", where, "--model", LAYOUT.model, "--json")) == {"blocks": 8}
    assert client.pins() == []
    with serving() as other:
        run("import", other.url, "acme.kv")
        assert load(other.connect(LAYOUT), A, tenant=salt_tenant("acme")).tokens == 20


def test_a_salt_is_deleted_under_the_callers_key_or_by_the_admin_under_all(run, monkeypatch, tmp_path):
    with serving(path=tmp_path / "cache", disk="64MiB", **with_keys()) as service:
        for who in ("acme", "globex", "admin"):
            service.connect(LAYOUT, who).put(A, torch.zeros(2, 2, 20, 2, 8).bfloat16(), tenant=salt_tenant("alice"))
        monkeypatch.setenv("TIERKV_API_KEY", KEYS["acme"])
        assert "5 blocks" in run("delete", service.url, "--tenant", "alice")
        assert "admin key" in run("resize", service.url, "--disk", "1GiB", fails=True)
        monkeypatch.setenv("TIERKV_API_KEY", KEYS["admin"])
        assert "10 blocks" in run("delete", service.url, "--cache-salt", "alice")
        assert "quotas" in run("resize", service.url, "--disk", "8MiB", fails=True)
