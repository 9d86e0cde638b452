import json
import socket

import pytest

from tests.support.kv import LAYOUT, put, sequence
from tierkv import Sliding
from tierkv.cli.main import main
from tierkv.daemon.control import ControlServer, _address


@pytest.fixture
def replicas(cpu, tmp_path):
    """Two stores with the same pin, under a path too long for a socket's address."""
    root, servers = tmp_path / ("long" * 40), []
    for number in range(2):
        store = cpu.open(LAYOUT, root / f"replica-{number}", write="on_eviction")
        put(store, sequence("a", 3))
        store.pin(sequence("a", 2), Sliding(60), pin_id="system")
        servers.append(ControlServer(store, root / f"replica-{number}"))
    yield root
    for server in servers:
        server.close()


def test_pins_are_listed_and_released_in_every_replica(cpu, replicas, capsys):
    assert main(["pins", str(replicas)]) == 0
    rows = [line.split()[:5] for line in capsys.readouterr().out.splitlines()[1:]]
    assert rows == [["system", f"replica-{number}", "-", "host", "8"] for number in range(2)]
    assert [main(["pins", str(replicas), "--release", "system"]) for _ in range(2)] == [0, 2]
    assert ("no pin 'system'" in capsys.readouterr().err, [store.pins() for store in cpu.stores]) == (True, [[], []])


def test_stats_can_flush_first(replicas, capsys):
    for flags, blocks in (([], 2), (["--flush"], 3)):
        assert main(["stats", str(replicas / "replica-1"), "--json", *flags]) == 0
        assert [stats["tiers"]["disk"]["blocks"] for stats in json.loads(capsys.readouterr().out).values()] == [blocks]
    assert (main(["stats", str(replicas)]), capsys.readouterr().out.count("stored blocks")) == (0, 2)


def test_only_the_owner_may_connect_and_nonsense_gets_an_error(replicas):
    assert (replicas / "replica-0" / "tierkv.sock").stat().st_mode & 0o777 == 0o600
    for line in (b"not json\n", b"[1]\n", b'{"command": "explode"}\n'):
        with socket.socket(socket.AF_UNIX) as client, _address(replicas / "replica-0") as address:
            client.connect(address)
            client.sendall(line)
            assert "error" in json.loads(client.recv(4096))


def test_a_folder_whose_engine_was_killed_is_not_running(tmp_path, capsys):
    with socket.socket(socket.AF_UNIX) as stale, _address(tmp_path) as address:
        stale.bind(address)
    assert (main(["pins", str(tmp_path)]), "No engine is running" in capsys.readouterr().err) == (2, True)
