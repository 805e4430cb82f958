"""Detects loopback addresses."""

import ipaddress
from functools import lru_cache


@lru_cache
def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
