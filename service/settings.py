"""The settings of the service: a TOML file, under `TIERKV_*` variables, under flags."""

import ipaddress
import json
import re
import tomllib
from collections.abc import Mapping
from dataclasses import Field, dataclass, field, fields
from typing import Any, NamedTuple, get_args, get_origin

from tierkv.errors import ConfigError
from tierkv.extras import needs
from tierkv.service.gateway.settings import GatewaySettings
from tierkv.settings import Checked, Settings, check_names, described, is_seconds, is_url
from tierkv.sizes import MIB, parse_size

_PREFIX = "TIERKV_"
# A client's key, the tests' own, and those that Kubernetes sets in every pod for a service named tierkv.
_NOT_SETTINGS = re.compile(r"TIERKV_(API_KEY|TEST_\w+|(\w+_)?(SERVICE_(HOST|PORT\w*)|PORT_\d+_\w+))")
_SIZES = ("gpu", "host", "disk", "max_block")
_TENANT, _KEY = re.compile(r"[\w.@+-]{1,64}"), re.compile(r"[!-~]{16,512}")


@dataclass(frozen=True)
class Tenant:
    """With no `quota`, it has an equal share of the room that the others' quotas leave."""

    keys: tuple[str, ...] = field(repr=False)
    quota: int | None = None
    pins: int = 1000


@dataclass(frozen=True)
class ServiceSettings(Checked):
    bind: str = described("127.0.0.1", "the address to listen on; any but loopback needs API keys")
    port: int = described(8000, "the port, or 0 for any free one")
    socket: str | None = described(None, "a Unix socket for this machine's engines, which can then read all the cache")
    socket_mode: str = described("600", "who may open the socket: 600 for its owner, 660 for its group too")
    tls_cert: str | None = described(None, "a certificate chain in PEM, to serve HTTPS")
    tls_key: str | None = described(None, "its private key, if that is in a file of its own")
    max_block: int = described(0, "the largest block of any model (default: 64MiB, or an eighth of a small disk)")
    max_requests: int = described(256, "the most requests that one tenant may have in progress")
    stall_seconds: float = described(15.0, "how long a client may stall before it is cut off")
    admin_key: str | None = described(None, "the API key of the admin", secret=True)
    tenants: Mapping[str, Tenant] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        for setting in fields(self):
            if setting.name != "tenants":
                _checked(setting.name, setting.type, getattr(self, setting.name))
        self._require("bind", self.bind, "an address")
        self._require("port", 0 <= self.port < 2**16, "from 0 to 65535")
        self._require("socket", self.socket is None or (self.socket and not is_url(self.socket)), "a path")
        self._require("socket_mode", re.fullmatch("0?6[06][06]", self.socket_mode), "'600', '660' or '666'")
        self._require("tls_cert", self.tls_cert is not None or self.tls_key is None, "a file")
        self._require("max_block", self.max_block <= 1024 * MIB, "at most 1GiB")
        self._require("max_requests", self.max_requests > 0, "a positive count")
        self._require("stall_seconds", is_seconds(self.stall_seconds) and self.stall_seconds, "positive")
        keys = [(f"A key of tenant {name!r}", key) for name, tenant in self.tenants.items() for key in tenant.keys]
        keys += [] if self.admin_key is None else [("admin_key", self.admin_key)]
        for whose, key in keys:
            if not (isinstance(key, str) and _KEY.fullmatch(key)):
                raise ConfigError(
                    f"{whose} must be 16 to 512 ASCII characters, with no space. Make one with `openssl rand -hex 32`."
                )
        if len({key for _, key in keys}) < len(keys):
            raise ConfigError("An API key is given twice. The admin and each tenant need keys of their own.")
        if not keys and not is_loopback(self.bind):
            raise ConfigError(
                f"On bind={self.bind!r} anyone on the network could read and change the cache. Set admin_key or "
                "give tenants keys, or bind to 127.0.0.1."
            )


class AllSettings(NamedTuple):
    service: ServiceSettings
    store: Settings
    gateway: GatewaySettings


FIELDS: dict[str, Field[Any]] = {
    f.name: f for kind in (Settings, ServiceSettings, GatewaySettings) for f in fields(kind)
}


def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def load(file: str | None, variables: Mapping[str, str], flags: Mapping[str, Any]) -> AllSettings:
    texts = {
        name.removeprefix(_PREFIX).lower(): text
        for name, text in variables.items()
        if name.startswith(_PREFIX) and text and not _NOT_SETTINGS.fullmatch(name) and not text.startswith("tcp://")
    }
    check_names((_PREFIX + name.upper() for name in texts), [_PREFIX + name.upper() for name in FIELDS], "variable")
    given = _read(file) if file else {}
    return parse(given | {name: _from_text(name, text) for name, text in (texts | dict(flags)).items()})


def parse(given: Mapping[str, Any]) -> AllSettings:
    if re.fullmatch(r"localhost|[\d.]+\.\d+\.\d+|[\da-f]*:[\da-f:]+", str(given.get("host"))):
        raise ConfigError(
            f"host is the size of the tier in host memory. To listen on {given['host']}, give it as bind."
        )
    store = Settings.parse(given, also=FIELDS)
    service, gateway = (
        {f.name: given[f.name] for f in fields(kind) if f.name in given} for kind in (ServiceSettings, GatewaySettings)
    )
    if service.get("socket") and (store.gpu or store.device):
        raise ConfigError("Engines on a socket map host memory and keep their own GPU pages. Leave gpu and device out.")
    if "max_block" in service:
        service["max_block"] = parse_size(service["max_block"], "max_block")
    if not isinstance(tenants := service.get("tenants", {}), Mapping):
        raise ConfigError("tenants must be a table for each tenant, such as [tenants.acme].")
    service["tenants"] = {name: _tenant(name, table) for name, table in tenants.items()}
    for name, value in gateway.items():
        if get_origin(FIELDS[name].type) is tuple and isinstance(value, str | list):
            gateway[name] = (value,) if isinstance(value, str) else tuple(value)
    return AllSettings(ServiceSettings(**service), store, GatewaySettings(**gateway))


def _tenant(name: str, table: object) -> Tenant:
    if not _TENANT.fullmatch(name):
        raise ConfigError(f"A tenant's name must be 1 to 64 letters, digits or any of '_.@+-', not {name!r}.")
    if not isinstance(table, Mapping):
        raise ConfigError(f"Tenant {name!r} must be a table: write [tenants.{name}], and under it keys = [...].")
    check_names(table, [f.name for f in fields(Tenant)], f"setting of tenant {name!r} named")
    keys, pins = table.get("keys"), table.get("pins", Tenant.pins)
    if not keys or not isinstance(keys, str | list):
        raise ConfigError(f"Tenant {name!r} needs keys: a list of API keys.")
    if type(pins) is not int or pins < 0:
        raise ConfigError(f"pins of tenant {name!r} must be a count, not {pins!r}.")
    quota = parse_size(table["quota"], f"tenants.{name}.quota") if "quota" in table else None
    return Tenant((keys,) if isinstance(keys, str) else tuple(keys), quota, pins)


def _read(file: str) -> dict[str, Any]:
    try:
        with open(file, "rb") as stream:
            data = stream.read(16 * MIB + 1)
        if len(data) > 16 * MIB:
            raise ConfigError(f"{file} is larger than 16 MiB, the limit for settings.")
        given = tomllib.loads("\n".join(re.split("\r\n?", data.decode(json.detect_encoding(data)))))
    except OSError as error:
        raise ConfigError(f"Cannot read {file}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{file} is not TOML: {error}") from None
    return {name.lower().replace("-", "_"): value for name, value in given.items()}


def _from_text(name: str, text: str) -> Any:
    if name in _SIZES or name in ("encryption_keys", "path"):
        return text
    if get_origin(FIELDS[name].type) is tuple:
        return text.replace(",", " ").split()
    is_scalar = {bool, int, float} & {FIELDS[name].type, *get_args(FIELDS[name].type)}
    return _checked(name, FIELDS[name].type, text, strict=False) if is_scalar else text


def _checked(name: str, kind: Any, value: object, strict: bool = True) -> Any:
    """The message leaves the value out, since it may be a key."""
    with needs("service", "`tierkv serve`"):
        from pydantic import TypeAdapter, ValidationError
    try:
        return TypeAdapter(kind).validate_python(value, strict=strict)
    except ValidationError as error:
        raise ConfigError(f"{name}: {error.errors()[0]['msg']}.") from None
