import json

import lmdb
import pytest
from xxhash import xxh3_64_digest

from tests.released.test_folders import check_whole
from tests.released.test_folders import folder as released  # noqa: F401 (a fixture)
from tests.support.damage import flip
from tests.support.kv import LAYOUT, bits, kv_for, load, put, sequence
from tierkv import FolderError, Layout
from tierkv.cipher import Keyring
from tierkv.cli.main import main
from tierkv.disk import rekey
from tierkv.disk.shard import Shard
from tierkv.disk.survey import survey
from tierkv.sizes import MIB

OLD, NEW, WRONG = (bytes([n]) * 32 for n in (1, 2, 3))
A, B = sequence("a", 6), sequence("b", 6)
TENANT, PIN = "secret-tenant", "secret-pin"


def fill(cpu, path, **settings):
    """Returns all that must not be seen in the files."""
    with cpu.open(LAYOUT, path, codec="none", **settings) as store:
        put(store, A, tenant=TENANT)
        store.pin(A, tenant=TENANT, pin_id=PIN)
        keys = list(store._core.directory.index.blocks)
    kv = bits(kv_for(A, salt=TENANT)[0, 0, :4]).numpy().tobytes()
    return [TENANT.encode(), PIN.encode(), LAYOUT.model.encode(), kv, *keys, keys[-1].hex().encode()]


@pytest.fixture
def folder(cpu, tmp_path):
    fill(cpu, tmp_path / "cache", encryption_keys=OLD)
    return tmp_path / "cache"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if not path.name.endswith("-lock")}


def visible(folder, secrets):
    return [secret for secret in secrets if any(secret in data for data in contents(folder).values())]


def check_held(cpu, folder, keys):
    with cpu.open(LAYOUT, folder, encryption_keys=keys) as store:
        assert (load(store, A, tenant=TENANT).tokens, [pin.id for pin in store.pins()]) == (24, [PIN])
        assert store.stats().damaged_blocks == 0


def run(command, folder, keys, monkeypatch, *options):
    monkeypatch.setenv("TIERKV_ENCRYPTION_KEYS", ",".join(key.hex() for key in keys))
    return main([command, str(folder), *options])


def change(path, table, name, how):
    with lmdb.open(str(path), subdir=False, max_dbs=2, map_size=2**30) as env:
        db = env.open_db(table)
        with env.begin(write=True, db=db) as txn:
            txn.put(name, how(txn.get(name)))


def checksummed(name, body):
    return xxh3_64_digest(name + body) + body


def test_nothing_can_be_read_in_the_files_and_all_comes_back(cpu, tmp_path, folder):
    secrets = fill(cpu, tmp_path / "plain")
    assert (visible(tmp_path / "plain", secrets), visible(folder, secrets)) == (secrets, [])
    check_held(cpu, folder, OLD)
    with cpu.open(LAYOUT, folder, encryption_keys=OLD) as store:
        store.unpin(PIN)
    assert cpu.open(LAYOUT, folder, encryption_keys=OLD).pins() == []


@pytest.mark.parametrize("marker", ["whole", "missing"])
@pytest.mark.parametrize(("keys", "message"), [([], "no key was given"), ([WRONG], "not among the keys given")])
def test_a_wrong_or_missing_key_is_an_error_and_changes_nothing(
    cpu, folder, keys, message, marker, monkeypatch, capsys
):
    if marker == "missing":
        (folder / "tierkv.json").unlink()
    before = contents(folder)
    with pytest.raises(FolderError, match=message):
        cpu.open(LAYOUT, folder, encryption_keys=keys or None, disk=MIB // 2)
    for command in ("inspect", "verify", "rekey")[: 2 + len(keys)]:
        assert (run(command, folder, keys, monkeypatch), message in capsys.readouterr().err) == (2, True)
    assert contents(folder) == before
    check_held(cpu, folder, OLD)


def test_an_encrypted_folder_with_no_blocks_yet_needs_a_key_too(cpu, tmp_path):
    cpu.open(LAYOUT, tmp_path, encryption_keys=OLD).close()
    with pytest.raises(FolderError, match="no key was given"):
        cpu.open(LAYOUT, tmp_path)


def test_a_release_that_reads_only_format_1_refuses_the_folder_and_finds_no_file_to_drop(folder):
    assert json.loads((folder / "tierkv.json").read_text())["format"] > 1
    assert [*folder.glob("blocks-*"), *folder.glob("pins*")] == []


def test_a_rotation_needs_the_old_key_until_it_is_finished(cpu, folder, monkeypatch, capsys):
    with cpu.open(LAYOUT, folder, encryption_keys=[NEW, OLD]) as store:
        put(store, B)
        store.unpin(PIN)
        store.pin(A, tenant=TENANT, pin_id=PIN)
        load(store, A, tenant=TENANT)  # This rewrites the entries under the new key, but not the records.
    for keys in (NEW, OLD):
        with pytest.raises(FolderError, match="not among the keys"):
            cpu.open(LAYOUT, folder, encryption_keys=keys)
    new, old = Keyring([NEW, OLD]).ids
    assert run("inspect", folder, [NEW, OLD], monkeypatch, "--json") == 0
    assert json.loads(capsys.readouterr().out)["keys"] == {new.hex(): 13, old.hex(): 6}

    assert (run("rekey", folder, [NEW, OLD], monkeypatch), "12 blocks and 1 pins" in capsys.readouterr().out) == (0, 1)
    assert visible(folder, [new, old]) == [new]
    assert run("verify", folder, [NEW], monkeypatch) == 0
    check_held(cpu, folder, NEW)


def test_a_plain_folder_is_encrypted_only_on_request_and_no_plaintext_stays(cpu, tmp_path, monkeypatch, capsys):
    secrets = fill(cpu, tmp_path)
    before = contents(tmp_path)
    with pytest.raises(FolderError, match="rekey --encrypt"):
        cpu.open(LAYOUT, tmp_path, encryption_keys=NEW)
    assert (run("rekey", tmp_path, [NEW], monkeypatch), contents(tmp_path)) == (2, before)
    assert (run("rekey", tmp_path, [NEW], monkeypatch, "--encrypt"), visible(tmp_path, secrets)) == (0, [])
    check_held(cpu, tmp_path, NEW)


def test_a_released_folder_is_encrypted_whole(cpu, released):  # noqa: F811
    assert rekey.rekey(released, [NEW], encrypt=True).blocks == 280
    check_whole(cpu, released, encryption_keys=NEW)


@pytest.mark.parametrize("steps", range(3))
def test_a_rekey_that_is_cut_short_loses_nothing(cpu, tmp_path, monkeypatch, steps):
    secrets, left, sync = fill(cpu, tmp_path), iter(range(steps, 0, -1)), rekey.Folder.sync

    def sync_until_failure(folder):
        if not next(left, 0):
            raise OSError("Input/output error")
        sync(folder)

    with monkeypatch.context() as patch:
        patch.setattr(rekey.Folder, "sync", sync_until_failure)
        with pytest.raises(FolderError, match="Run this again"):
            rekey.rekey(tmp_path, [NEW], encrypt=True)
    rekey.rekey(tmp_path, [NEW], encrypt=True)
    check_held(cpu, tmp_path, NEW)
    assert (visible(tmp_path, secrets), survey(tmp_path, True, [NEW]).blocks) == ([], 6)


def test_a_rekey_on_a_full_disk_loses_nothing(cpu, folder, monkeypatch):
    def full(*_):
        raise lmdb.DiskError("No space left on device")

    before = contents(folder)
    monkeypatch.setattr(Shard, "add", full)
    with pytest.raises(FolderError, match="No space"):
        rekey.rekey(folder, [NEW, OLD], encrypt=False)
    assert contents(folder) == before


def test_plain_files_in_an_encrypted_folder_are_never_served(cpu, folder, tmp_path):
    with cpu.open(LAYOUT, tmp_path / "plain") as store:
        put(store, B)
        store.pin(B)
    for plain, sealed in (("blocks-0001.mdb", "sealed-0002.mdb"), ("pins.mdb", "sealed-pins.mdb")):
        (tmp_path / "plain" / plain).rename(folder / plain)
        with pytest.raises(FolderError, match="not encrypted"):
            cpu.open(LAYOUT, folder, encryption_keys=OLD)
        (folder / plain).rename(folder / sealed)
    store = cpu.open(LAYOUT, folder, encryption_keys=OLD)
    assert (load(store, B).tokens, store.pins(), load(store, A, tenant=TENANT).tokens) == (0, [], 24)


@pytest.mark.parametrize("what", ["flipped record", "plain record", "moved record", "flipped entry", "moved entry"])
def test_a_changed_record_or_entry_is_a_counted_miss(cpu, folder, tmp_path, what):
    fill(cpu, tmp_path / "plain")
    path, first, third, taken = folder / "sealed-0001.mdb", (1).to_bytes(6, "big"), (3).to_bytes(6, "big"), []
    table, piece = (b"pieces", b"\0\0") if "record" in what else (b"entries", b"")
    source = (tmp_path / "plain" / "blocks-0001.mdb", third) if "plain" in what else (path, first)
    change(source[0], table, source[1] + piece, lambda value: taken.append(value) or value)

    def spoil(value):
        value = flip(value) if "flipped" in what else taken[0]
        return value if piece else checksummed(third, value[8:])

    change(path, table, third + piece, spoil)
    assert len(survey(folder, True, [OLD]).problems) == 1
    store = cpu.open(LAYOUT, folder, encryption_keys=OLD)
    assert (load(store, A, tenant=TENANT).tokens, store.stats().damaged_blocks) == (8, 1)


def test_encrypted_files_stay_under_a_cap_that_is_lowered(cpu, tmp_path):
    layout = Layout("small", layers=1, kv_heads=1, head_dim=16, block_tokens=4)
    for cap in (MIB, MIB // 2):
        with cpu.open(layout, tmp_path, host=0, disk=cap, encryption_keys=OLD) as store:
            for i in range(30):
                assert put(store, tokens := sequence((cap, i), 30)) == 120
            stats = store.stats()
            assert (stats.file_bytes <= cap, stats.tiers["disk"].evicted_blocks > 0) == (True, True)
            assert (stats.disk_errors, stats.damaged_files, load(store, tokens).tokens) == (0, 0, 120)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_key_file_is_read_as_editors_save_it(folder, tmp_path, encoding):
    (tmp_path / "keys").write_bytes(f"{NEW.hex().upper()}\r\n\r\n{OLD.hex()} \r\n".encode(encoding))
    assert main(["verify", str(folder), "--key-file", str(tmp_path / "keys")]) == 0


def test_rekey_says_what_it_lacks(cpu, folder, tmp_path, monkeypatch, capsys):
    assert (run("rekey", folder, [], monkeypatch), "No keys" in capsys.readouterr().err) == (2, True)
    assert (run("rekey", tmp_path / "none", [OLD], monkeypatch), (tmp_path / "none").exists()) == (2, False)
    cpu.open(LAYOUT, folder, encryption_keys=OLD)
    assert (run("rekey", folder, [OLD], monkeypatch), "in use" in capsys.readouterr().err) == (2, True)
