"""Host addresses, and the rules that decide which of them a command can connect to."""

import re
from collections.abc import Callable, Collection, Container, Iterable, Sequence
from dataclasses import dataclass, field
from ipaddress import IPv4Address, IPv6Address, IPv6Network, ip_address
from typing import Literal, NamedTuple

from git_speculate.agents.routes import Route

# listed:  only the hosts that the rules list
# public:  any public host name too
# open:    anything but the host machine itself and link-local addresses
# host:    anything
type AccessLevel = Literal["listed", "public", "open", "host"]
type IPFilter = Callable[[str], bool] | None  # None allows every IP address

HTTP_PORT = 80
HTTPS_PORT = 443

# The last label must begin with a letter, so that no notation of an IP address matches.
_HOSTNAME_PATTERN = re.compile(r"(?:[a-z0-9_-]{1,63}\.)*(?!0x[0-9a-f]*$)[a-z][a-z0-9_-]{0,62}")
_HOST_AND_PORT_PATTERN = re.compile(r"(?:\[([0-9a-f:.]{2,45})\]|([^:]{1,254}))(?::([0-9]{1,5}))?")
_NAT64_NETWORK = IPv6Network("64:ff9b::/96")


class HostAddress(NamedTuple):
    """A lower-case host and a port. `str()` gives the format of `--allow`."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: str, default_port: int = HTTPS_PORT) -> HostAddress:
        """Parse `text` as HOST or HOST:PORT, or raise ValueError."""
        match = _HOST_AND_PORT_PATTERN.fullmatch(text.lower())
        if not match:
            raise ValueError(text)
        host = (match[1] or match[2]).removesuffix(".")
        port = int(match[3] or default_port)
        if not 0 < port < 65536:
            raise ValueError(text)
        if not _HOSTNAME_PATTERN.fullmatch(host):
            host = str(ip_address(host))
        return cls(host, port)

    @property
    def has_hostname(self) -> bool:
        return _HOSTNAME_PATTERN.fullmatch(self.host) is not None

    @property
    def is_localhost(self) -> bool:
        return self.host in ("localhost", "127.0.0.1", "::1")

    @property
    def host_and_port(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{host}:{self.port}"

    def __str__(self) -> str:
        return self.host_and_port.removesuffix("" if self.is_localhost else f":{HTTPS_PORT}")


class HostList:
    """A set of HOST, HOST:PORT and *.SUFFIX entries. Port 443 also matches port 80."""

    def __init__(self, entries: Iterable[str] = ()) -> None:
        """Raise ValueError with the first of `entries` that is invalid."""
        self.exact_addresses: set[HostAddress] = set()
        self._wildcard_suffixes: set[HostAddress] = set()
        for entry in entries:
            try:
                address = HostAddress.parse(entry.removeprefix("*."))
            except ValueError:
                raise ValueError(entry) from None
            if not entry.startswith("*."):
                self.exact_addresses.add(address)
            elif address.has_hostname:
                self._wildcard_suffixes.add(address)
            else:
                raise ValueError(entry)

    def __contains__(self, address: HostAddress) -> bool:
        if address in self.exact_addresses:
            return True
        for suffix in self._wildcard_suffixes:
            if address.host.endswith(f".{suffix.host}") and address.port == suffix.port:
                return True
        return address.port == HTTP_PORT and HostAddress(address.host, HTTPS_PORT) in self


class RequestDeniedError(Exception):
    """An error that the gateway sends as its own response, with the HTTP `status`."""

    def __init__(self, reason: str, status: int = 403) -> None:
        super().__init__(reason)
        self.status = status


class HostBlockedError(RequestDeniedError):
    """A denial that `--allow` overrides."""

    def __init__(self, address: HostAddress, reason: str) -> None:
        super().__init__(f"{address} {reason}; --allow {address} permits it")
        self.address = address


@dataclass(frozen=True)
class AccessRules:
    """The network rules for one command."""

    access_level: AccessLevel = "listed"
    allowed_hosts: HostList = field(default_factory=HostList)  # these can be private addresses
    learned_hosts: Container[HostAddress] = ()  # from the baseline; these must be public
    model_hosts: Collection[str] = ()  # routes only, since a tunnel could carry another API key
    routes: Sequence[Route] = ()
    # Takes a request's model and returns why it is over budget. Called on the gateway's threads.
    get_budget_denial: Callable[[str | None], str | None] = lambda model: None

    @property
    def is_filtered(self) -> bool:
        return self.access_level in ("listed", "public")

    def find_routes(self, address: HostAddress) -> list[Route]:
        return [route for route in self.routes if route.address == address]

    def authorize_host(self, address: HostAddress) -> IPFilter:
        """Return the filter for the IP addresses of `address`, or raise HostBlockedError."""
        if self.access_level == "host" or address in self.allowed_hosts.exact_addresses:
            return None
        if self.access_level == "open":
            return None if address in self.allowed_hosts else is_remote_ip
        if address.host in self.model_hosts:
            raise HostBlockedError(address, "serves a model, which only its own agent may reach")
        if address in self.allowed_hosts:
            return None
        is_web_host = address.has_hostname and address.port in (HTTP_PORT, HTTPS_PORT)
        if (self.access_level == "public" and is_web_host) or address in self.learned_hosts:
            return is_public_ip
        raise HostBlockedError(address, "is not among the hosts that this sandbox may reach")


def is_public_ip(ip_text: str) -> bool:
    address = _unwrap_embedded_ipv4(ip_text)
    if isinstance(address, IPv6Address) and address.is_site_local:
        return False
    # `is_global` alone is true of multicast, and of IPv6's reserved ranges.
    return address.is_global and not address.is_multicast and not address.is_reserved


def is_remote_ip(ip_text: str) -> bool:
    """Return whether `ip_text` is neither this machine's loopback nor link-local."""
    address = _unwrap_embedded_ipv4(ip_text)
    return not (address.is_loopback or address.is_unspecified or address.is_link_local)


def _unwrap_embedded_ipv4(ip_text: str) -> IPv4Address | IPv6Address:
    """Parse `ip_text`. For a NAT64, IPv4-mapped or 6to4 address, return its IPv4 address."""
    address = ip_address(ip_text.partition("%")[0])
    if isinstance(address, IPv4Address):
        return address
    if address in _NAT64_NETWORK:
        return IPv4Address(address.packed[-4:])
    return address.ipv4_mapped or address.sixtofour or address
