"""Run a server on a data directory."""

import argparse
import contextlib
import logging

from replaysvc.cli.flags import add_flag, add_token_flag, read_token, require_posix, switch
from replaysvc.core.errors import SettingsError, quoted, suggestion
from replaysvc.core.units import parse_size
from replaysvc.protocol.credentials import TLS

_LEVELS = ("debug", "info", "warning", "error")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flag(parser, "--data", "DIR", "the data directory, made if it does not exist", required=True)
    add_flag(
        parser, "--listen", "HOST:PORT", "default 127.0.0.1:7411; port 0 picks one", default="127.0.0.1:7411"
    )
    add_flag(parser, "--config", "FILE", "a TOML file that declares tables")
    add_flag(
        parser, "--cache-size", "SIZE", "default: up to a quarter of the machine's or container's memory"
    )
    add_flag(parser, "--reserve", "SIZE", "disk to keep free; default 256MiB, or a tenth of a small disk")
    add_flag(
        parser, "--http", "HOST:PORT", "serve the web page and /metrics here, with the same token and TLS"
    )
    add_flag(parser, "--health", "HOST:PORT", "also answer health checks here, with no token or TLS")
    add_token_flag(parser)
    add_flag(parser, "--tls-cert", "FILE", "the server's certificate chain, in PEM")
    add_flag(parser, "--tls-key", "FILE", "its private key, in PEM")
    add_flag(parser, "--tls-client-ca", "FILE", "require client certificates signed by this CA")
    parser.add_argument(
        "--insecure",
        action="store_true",
        help="allow listening beyond loopback with no token [REPLAYSVC_INSECURE]",
    )
    add_flag(parser, "--log-level", "LEVEL", "debug, info (the default), warning or error", default="info")


def run(arguments: argparse.Namespace) -> int:
    require_posix("A server")

    from replaysvc.server.access import Access
    from replaysvc.server.config import load_config
    from replaysvc.server.serve import ServerOptions, serve

    level = arguments.log_level.lower()
    if level not in _LEVELS:
        raise SettingsError(f"There is no log level {quoted(level)}. {suggestion(level, _LEVELS)}")
    if not arguments.data:
        raise SettingsError("--data must name a directory.")
    files = arguments.tls_client_ca, arguments.tls_cert, arguments.tls_key
    options = ServerOptions(
        data=arguments.data,
        listen=arguments.listen,
        tables=load_config(arguments.config) if arguments.config else {},
        cache_size=parse_size("--cache-size", arguments.cache_size) if arguments.cache_size else None,
        reserve=parse_size("--reserve", arguments.reserve) if arguments.reserve else None,
        access=Access(
            read_token(arguments), TLS(*files) if any(files) else None, switch(arguments, "--insecure")
        ),
        health=arguments.health,
        http=arguments.http,
    )
    logging.basicConfig(level=level.upper(), format="%(asctime)s %(levelname)s %(message)s")
    _allow_many_connections()
    serve(options)
    return 0


def _allow_many_connections() -> None:
    """Each client takes a file descriptor, and the usual soft limit is 1024."""
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 16384 if hard == resource.RLIM_INFINITY else min(hard, 16384)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
