"""Which addresses and hosts a media link may reach."""

from collections.abc import Iterable
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address

from yarl import URL

_GLOBAL_UNICAST = IPv6Network("2000::/3")
_NAT64 = IPv6Network("64:ff9b::/96")
# Python calls these global, in some versions or in all. The last is Azure's host agent.
_INTERNAL = tuple(map(IPv4Network, ("192.0.0.0/24", "192.88.99.0/24", "168.63.129.16/32")))


def is_public_address(address: str) -> bool:
    """An IPv6 address that wraps an IPv4 address is judged by that one."""
    ip = ip_address(address)
    if isinstance(ip, IPv6Address):
        wrapped = IPv4Address(ip.packed[-4:]) if ip in _NAT64 else ip.ipv4_mapped or ip.sixtofour
        if wrapped is None:
            return ip in _GLOBAL_UNICAST and ip.is_global
        ip = wrapped
    return ip.is_global and not ip.is_multicast and not any(ip in net for net in _INTERNAL)


def is_listed_host(url: URL, domains: Iterable[str]) -> bool:
    """Each of `domains` is a host, for any port, or host:port. Subdomains are not included."""
    return any(
        _host(entry) == _host(url) and entry.explicit_port in (None, url.port)
        for entry in map(parse_domain, domains)
    )


def parse_domain(domain: str) -> URL:
    """Raises ValueError for anything but a host with an optional port."""
    url = URL(f"//{domain}")
    if not url.raw_host or "/" in domain or "*" in domain:
        raise ValueError(domain)
    return url


def _host(url: URL) -> str:
    return (url.raw_host or "").rstrip(".")
