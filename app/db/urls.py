"""Converts the database URLs of hosting providers and frameworks to the form that asyncpg reads."""

import re
import ssl
from urllib.parse import parse_qsl, quote, urlencode

_URL_PATTERN = re.compile(
    r"postgres(?:ql)?(?:\+\w+)?://(?:(?P<login>[^?]*|[^/]*)@)?"
    r"(?P<hosts>[^/?]*)(?P<path>/[^?]*)?(?:\?(?P<query>.*))?"
)
_HOST_PATTERN = re.compile(r"(\[[^\]]+\]|[^:]*)(:\d{0,5})?")

_OPTION_ALIASES = {"ssl": "sslmode", "schema": "search_path", "currentSchema": "search_path"}
_SSL_MODES = {"true": "require", "1": "require", "no-verify": "require", "false": "disable"}
_IGNORED_OPTIONS = re.compile(
    r"channel_binding|connect_timeout|connection_limit|pool_timeout|gssencmode|keepalives\w*"
    r"|sslaccept|sslcompression|sslsni|supa|uselibpqcompat|prepared_statement_cache_size"
)
"""Options of other clients. asyncpg would send them to the server, which rejects them."""


def normalize_database_url(url: str) -> str:
    """Return `url` in asyncpg's form, or raise a `ValueError` that omits it and its password."""
    if not (parts := _URL_PATTERN.fullmatch(url.strip())):
        raise ValueError("must start with postgres:// or postgresql://")
    if not all(_HOST_PATTERN.fullmatch(host) for host in parts["hosts"].split(",")):
        raise ValueError("must look like postgres://USER:PASSWORD@HOST:PORT/DATABASE")
    login = f"{quote(parts['login'], safe='%:')}@" if parts["login"] else ""
    query = urlencode(_normalize_options(parts["query"] or ""), quote_via=quote, safe="/")
    return f"postgresql://{login}{parts['hosts']}{parts['path'] or ''}?{query}".removesuffix("?")


def _normalize_options(query: str) -> dict[str, str]:
    """Convert a URL's query to asyncpg's options. Raise `ValueError` if it sets `pgbouncer`."""
    options = {
        _OPTION_ALIASES.get(name, name): value
        for name, value in parse_qsl(query)
        if not _IGNORED_OPTIONS.fullmatch(name)
    }
    if options.pop("pgbouncer", "false") != "false":
        raise ValueError("is a transaction pooler's, which cannot LISTEN; use the direct URL")
    if mode := options.get("sslmode"):
        options["sslmode"] = _SSL_MODES.get(mode, mode)
    if options.get("sslrootcert") == "system":
        roots = ssl.get_default_verify_paths()
        options["sslrootcert"] = roots.cafile or roots.openssl_cafile
        options.setdefault("sslmode", "verify-full")
    return options
