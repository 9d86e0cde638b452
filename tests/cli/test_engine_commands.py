import json

import pytest

from tests.support.kv import LAYOUT, put, sequence
from tierkv import Sliding
from tierkv.cli.main import main
from tierkv.daemon.cache import Cache
from tierkv.daemon.channel import SOCKET_NAME
from tierkv.daemon.server import Server, bind


@pytest.fixture
def replicas(cpu, tmp_path):
    """Two engines with no daemon and the same pin, under a path too long for a socket's address."""
    root, servers = tmp_path / ("long" * 40), []
    for number in range(2):
        store = cpu.open(LAYOUT, root / f"replica-{number}", write="on_eviction")
        put(store, sequence("a", 3))
        store.pin(sequence("a", 2), Sliding(60), pin_id="system")
        socket = root / f"replica-{number}" / SOCKET_NAME
        servers.append(Server(bind(socket), socket, Cache(store._core)))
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


def test_a_deletion_reaches_every_replica_and_a_command_for_one_cache_asks_which(cpu, replicas, capsys):
    assert (main(["resize", str(replicas), "--disk", "1GiB"]), "Name one" in capsys.readouterr().err) == (2, True)
    assert (main(["delete", str(replicas), "--all"]), capsys.readouterr().out) == (0, "Deleted 6 blocks.\n")
    assert [store.lookup(sequence("a", 3)).tokens for store in cpu.stores] == [0, 0]


def test_a_folder_whose_engine_was_killed_is_not_running(tmp_path, capsys):
    bind(tmp_path / SOCKET_NAME).close()
    assert (main(["pins", str(tmp_path)]), "No engine is running" in capsys.readouterr().err) == (2, True)
