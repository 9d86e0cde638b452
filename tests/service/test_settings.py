import pytest

from tierkv import ConfigError
from tierkv.service.settings import load

FILE = """
path = "cache"
port = 1
host = "1GiB"
admin_key = "admin-key-0123456789"

[tenants.acme]
keys = ["acme-key-0123456789"]
quota = "1GB"
"""


@pytest.mark.parametrize(("encoding", "end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_flags_win_over_variables_and_those_over_the_file(tmp_path, encoding, end):
    (tmp_path / "s.toml").write_text(FILE, encoding, newline=end)
    variables = {"TIERKV_PORT": "2", "TIERKV_HOST": "2GiB", "TIERKV_KEEP_UNRETAINED": "No", "TIERKV_TIMEOUT": "2.5"}
    service, store, _ = load(str(tmp_path / "s.toml"), variables, {"port": "3"})
    assert (service.port, service.tenants["acme"].quota) == (3, 10**9)
    assert (store.path, store.host, store.keep_unretained, store.timeout) == ("cache", 2**31, False, 2.5)
    assert "0123456789" not in repr(service)


def test_the_variables_that_kubernetes_sets_are_no_settings():
    variables = {"TIERKV_PORT": "tcp://127.0.0.1:80", "TIERKV_SERVICE_HOST": "x", "TIERKV_PORT_80_TCP_PROTO": "tcp"}
    assert load(None, variables, {}).service.port == 8000


@pytest.mark.parametrize(
    ("text", "variables", "cause"),
    [
        ("prot = 1", {}, "Did you mean 'port'"),
        ("", {"TIERKV_ADMINKEY": "x"}, "Did you mean 'TIERKV_ADMIN_KEY'"),
        ("", {"TIERKV_PORT": "eighty"}, "port.*valid integer"),
        ('port = "80"', {}, "port.*valid integer"),
        ("admin_key = 1234567890123456789", {}, r"^admin_key\D*$"),
        ("port = ", {}, "not TOML.*line 1|end of document"),
        pytest.param(f"port = {'9' * 5000}", {}, "not TOML", id="endless number"),
        pytest.param(f"host = {'9' * 400}", {}, "host", id="endless size"),
        ('bind = "0.0.0.0"', {}, "anyone on the network"),
        ('bind = "::"', {}, "anyone on the network"),
        ('host = "0.0.0.0"', {}, "bind"),
        ('admin_key = "short"', {}, "^admin_key must be 16"),
        (FILE.replace("acme-key", "admin-key"), {}, "given twice"),
        (FILE.replace("quota", "qota"), {}, "Did you mean 'quota'"),
        (FILE.replace("acme]", '"a/b"]'), {}, "tenant's name"),
        ("[tenants.acme]\npins = 1", {}, "needs keys"),
        ('tls_key = "key.pem"', {}, "tls_cert"),
    ],
)
def test_a_wrong_setting_is_named(tmp_path, text, variables, cause):
    (tmp_path / "s.toml").write_text(text)
    with pytest.raises(ConfigError, match=cause):
        load(str(tmp_path / "s.toml"), variables, {})
