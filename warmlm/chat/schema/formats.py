"""Gives a pattern for each string `format` that is enforced. Any other format is an annotation.

The patterns leave out what the RFCs allow and pydantic or zod refuse, such as a leap second or a dotless mail domain.
"""

_HEX = "[0-9a-fA-F]"

_YEAR = "(?:[0-9]{3}[1-9]|[0-9]{2}[1-9]0|[0-9][1-9]00|[1-9]000)"
_FOURTH = "(?:0[48]|[2468][048]|[13579][26])"
_DAY = "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = f"(?:{_YEAR}-{_DAY}|(?:[0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
_CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]{{1,9}})?(?:Z|[+-]{_CLOCK})"
_COUNT = "[0-9]{1,6}"
_HOURS = f"T(?:{_COUNT}H(?:{_COUNT}M)?(?:{_COUNT}S)?|{_COUNT}M(?:{_COUNT}S)?|{_COUNT}S)"
_DAYS = f"(?:{_COUNT}Y(?:{_COUNT}M)?(?:{_COUNT}D)?|{_COUNT}M(?:{_COUNT}D)?|{_COUNT}D)"

_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"(?:{_OCTET}\.){{3}}{_OCTET}"
_HEXTET = f"{_HEX}{{1,4}}"

_LABEL = "[a-zA-Z0-9](?:-?[a-zA-Z0-9]){0,30}"
_MAILBOX = r"[a-zA-Z0-9_'+%\-]{1,40}(?:\.[a-zA-Z0-9_'+%\-]{1,40}){0,4}"
_EMAIL = rf"{_MAILBOX}@(?:{_LABEL}\.){{1,5}}[a-zA-Z]{{2,24}}"

_URI_CHARACTER = rf"(?:[a-zA-Z0-9\-._~!$&'()*+,;=:@/?]|%{_HEX}{{2}})"
_URI_TAIL = f"{_URI_CHARACTER}*(?:#{_URI_CHARACTER}*)?"
_PORT = "(?:[0-9]{1,4}|[1-5][0-9]{4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5])"


def _hextets(low: int, high: int) -> str:
    return f"(?:{_HEXTET}(?::{_HEXTET}){{{max(low - 1, 0)},{high - 1}}}){'' if low else '?'}" if high else ""


_IPV6 = "(?:" + "|".join([_hextets(8, 8), *(f"{_hextets(n, n)}::{_hextets(0, 7 - n)}" for n in range(8))]) + ")"
_HOST = rf"(?:(?:[a-zA-Z0-9_\-]+\.)*[a-zA-Z][a-zA-Z0-9_\-]*|{_IPV4}|\[{_IPV6}\])"
_AFTER_SCHEME = rf"://(?:[a-zA-Z0-9\-._~:]+@)?{_HOST}(?::{_PORT})?(?:[/?]{_URI_TAIL}|#{_URI_CHARACTER}*)?"
_URI = rf"[a-zA-Z][a-zA-Z0-9+.\-]*(?:{_AFTER_SCHEME}|:[a-zA-Z+]{_URI_TAIL})|(?:file:///|tel:|geo:){_URI_TAIL}"


def _ipv4_network(length: int) -> str:
    """Matches the networks with this prefix length, whose host bits are zero."""
    octets = []
    for first_bit in range(0, 32, 8):
        step = 2 ** min(8, max(0, first_bit + 8 - length))
        octets.append(_OCTET if step == 1 else f"(?:{'|'.join(map(str, range(0, 256, step)))})")
    return r"\.".join(octets) + f"/{length}"


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


def _base64(alphabet: str) -> str:
    return f"(?:{alphabet}{{4}})*(?:{alphabet}[AQgw]==|{alphabet}{{2}}[AEIMQUYcgkosw048]=)?"


_IPV4_NETWORK = "|".join(map(_ipv4_network, range(33)))
_IPV6_NETWORK = "|".join([*(f"{_hextets(min(n, 1), n)}::/{16 * n}" for n in range(8)), f"{_IPV6}/128"])
_IPV4_INTERFACE = f"{_IPV4}/(?:3[0-2]|[12]?[0-9])"
_IPV6_INTERFACE = f"{_IPV6}/(?:12[0-8]|1[01][0-9]|[1-9]?[0-9])"

_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P(?:{_COUNT}W|{_DAYS}(?:{_HOURS})?|{_HOURS})",
    "email": _EMAIL,
    "hostname": r"[a-zA-Z0-9](?:[a-zA-Z0-9\-]*[a-zA-Z0-9])?(?:\.[a-zA-Z0-9](?:[a-zA-Z0-9\-]*[a-zA-Z0-9])?)*",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uri": _URI,
    "uuid": _uuid(_HEX, _HEX),
    # The rest are pydantic's own names.
    **{f"uuid{version}": _uuid(version, "[89abAB]") for version in "1345678"},
    "base64": _base64("[A-Za-z0-9+/]"),
    "base64url": _base64(r"[A-Za-z0-9_\-]"),
    "fraction": "-?[0-9]+(?:/[1-9][0-9]*)?",
    "name-email": rf"{_EMAIL}|[\p{{L}}]+(?: [\p{{L}}]+)* <{_EMAIL}>",
    "multi-host-uri": _URI,
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "ipv4interface": _IPV4_INTERFACE,
    "ipv6interface": _IPV6_INTERFACE,
    "ipvanyinterface": f"{_IPV4_INTERFACE}|{_IPV6_INTERFACE}",
    "ipv4network": _IPV4_NETWORK,
    "ipv6network": _IPV6_NETWORK,
    "ipvanynetwork": f"{_IPV4_NETWORK}|{_IPV6_NETWORK}",
}

# zod writes these into its pattern for a duration. Every duration of the format above passes them.
DURATION_LOOKAHEADS = (r"(?!.*W)", r"(?=\d|T\d)", r"(?=\d)")

_HTTP_URL_LENGTH = 2083


def format_pattern(name: str, max_length: object) -> str | None:
    if name == "uri" and max_length == _HTTP_URL_LENGTH:  # this is all that marks pydantic's HttpUrl
        return f"^https?{_AFTER_SCHEME}$"
    return f"^(?:{_FORMATS[name]})$" if name in _FORMATS else None
