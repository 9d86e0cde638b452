"""A Valkey that moves, fails over or takes no writes."""

import contextlib

import pytest

from tests.remote.proxies import Name
from tests.remote.test_secrets import NEW, OLD
from tests.remote.test_sharing import A, share
from tests.support.kv import LAYOUT, load, put, sequence
from tests.support.servers import HOST, PASSWORD, Cluster, Valkey, free_ports
from tests.support.waiting import wait_for
from tierkv import RemoteError

B = sequence("b", 3)

pytestmark = pytest.mark.usefixtures("quick_retries")


@pytest.fixture
def pair(tmp_path):
    """Two servers, and a name that leads to the first."""
    with Valkey(tmp_path / "old") as old, Valkey(tmp_path / "new") as new, Name(old.port) as name:
        yield old, new, name, {"remote": name.url(old, "x"), "timeout": 200}


def test_writes_follow_the_name_when_the_primary_is_demoted(cpu, pair):
    old, new, name, settings = pair
    store = cpu.open(LAYOUT, **settings)
    put(store, A)
    store.flush()
    old.client.replicaof(HOST, new.port)
    name.to = new.port
    put(store, B)
    store.flush()
    assert (len(new.objects("x")), store.stats().remote_errors) == (3, 0)


def test_a_deletion_lists_the_new_primary_and_not_the_one_that_is_still_connected(cpu, pair):
    _, new, name, settings = pair
    store = cpu.open(LAYOUT, **settings)
    name.to = new.port
    share(cpu, settings, A)
    assert (store.delete(everything=True), new.objects("x")) == (6, {})


def test_a_dropped_connection_costs_no_hit(cpu, settings, server):
    share(cpu, settings, A)
    store = cpu.open(LAYOUT, **settings)
    assert server.client.client_kill_filter(_type="normal", skipme=True)
    assert (load(store, A).tokens, store.stats().remote_errors) == (24, 0)


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["killed", "silent"])
def test_a_cluster_is_found_at_new_addresses_behind_its_name(cpu, tmp_path, ending):
    with Cluster(tmp_path / "old") as old, Cluster(tmp_path / "new") as new, Name(old.nodes[0].port) as name:
        store = cpu.open(LAYOUT, remote=name.url(old, "x"), timeout=1)
        put(store, A)
        wait_for(lambda: len(old.objects("x")) == 6)
        with contextlib.ExitStack() as frozen:
            for node in old.nodes:
                node.kill() if ending == "killed" else frozen.enter_context(node.frozen())
            name.to = new.nodes[0].port
            put(store, sequence("long", 200))
            wait_for(lambda: len(new.objects("x")) == 200)
            share(cpu, {"remote": new.url("x"), "timeout": 200}, B)
            wait_for(lambda: load(store, B).tokens == 12)


@pytest.mark.slow
def test_a_replica_takes_over_from_the_very_node_that_the_url_names(cpu, tmp_path):
    options = ["--cluster-enabled", "yes", "--cluster-port", "{spare}"]
    with Cluster(tmp_path / "cluster") as cluster, Valkey(tmp_path / "replica", *options) as replica:
        first, second = cluster.nodes
        store = cpu.open(LAYOUT, remote=cluster.url("x"), timeout=200)
        share(cpu, {"remote": cluster.url("x"), "timeout": 200}, tokens := sequence("long", 40))
        for node in cluster.nodes:
            replica.client.execute_command("CLUSTER", "MEET", HOST, node.port, node.spare_port)
        wait_for(lambda: replica.client.cluster("info")["cluster_state"] == "ok")
        replica.client.execute_command("CLUSTER", "REPLICATE", first.client.execute_command("CLUSTER", "MYID"))
        wait_for(lambda: replica.client.dbsize() == first.client.dbsize() > 0)
        first.kill()
        assert load(store, tokens).tokens == 0
        replica.client.execute_command("CLUSTER", "FAILOVER", "TAKEOVER")
        wait_for(lambda: load(store, tokens).tokens == 160)
        put(store, B)
        wait_for(lambda: len(replica.objects("x") | second.objects("x")) == 43)
        assert store.delete(everything=True) == 43
        assert replica.objects("x") | second.objects("x") == {}


def as_a_reader(server):
    server.client.execute_command("ACL", "SETUSER", "reader", "on", f">{PASSWORD}", "~*", "+@read", "+@connection")
    return server.url("x").replace("//:", "//reader:")


@pytest.mark.parametrize(
    "forbid",
    [
        as_a_reader,
        lambda server: server.client.config_set("min-replicas-to-write", 1) and server.url("x"),
        lambda server: server.client.config_set("maxmemory", 1) and server.url("x"),
        lambda server: server.client.replicaof(HOST, *free_ports(1)) and server.url("x"),
    ],
    ids=["no right", "too few replicas", "full", "a replica"],
)
def test_a_server_that_takes_no_writes_serves_reads_even_to_a_store_with_a_new_key(cpu, tmp_path, forbid):
    with Valkey(tmp_path) as server:
        share(cpu, {"remote": server.url("x"), "timeout": 200, "encryption_keys": OLD}, A)
        with cpu.open(LAYOUT, remote=forbid(server), timeout=200, encryption_keys=[NEW, OLD]) as store:
            assert [load(store, A).by_tier[tier] for tier in ("remote", "host")] == [24, 24]
            store.flush()  # It has only hit, so it owes the server nothing.
            put(store, B)
            with pytest.raises(RemoteError, match="has not taken"):
                store.flush()


def test_a_key_that_could_not_be_listed_at_the_start_is_listed_before_its_first_block(cpu, tmp_path):
    with Valkey(tmp_path) as server:
        server.client.config_set("maxmemory", 1)
        with cpu.open(LAYOUT, remote=server.url("x"), timeout=200, encryption_keys=OLD) as store:
            server.client.config_set("maxmemory", 0)
            assert not server.client.exists("x/tierkv1/keys")
            put(store, A)
        assert (server.client.exists("x/tierkv1/keys"), len(server.objects("x"))) == (1, 6)
