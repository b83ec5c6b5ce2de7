"""`redink serve`: any environment behind OpenEnv's own server."""

import contextlib
import importlib.util
import signal
import socket
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import metadata
from typing import TYPE_CHECKING

from redink.compat.openenv.hosting import Host, open_host
from redink.compat.openenv.instance import Failed, Refused
from redink.compat.openenv.tokens import TOKEN_VARIABLE, read_token
from redink.compat.openenv.wire import HOW_TO_INSTALL, MAX_FRAME_BYTES, is_loopback
from redink.config import EnvConfig, SandboxConfig, Section
from redink.core.errors import InputError
from redink.core.imports import hidden
from redink.recipes import apply_overrides

if TYPE_CHECKING:
    import uvicorn

_SHORTEST_TOKEN = 16
_TRAINERS_KEYS = {"max_turns", "max_observation_tokens", "episodes"}
_SECONDS_TO_STOP = 10


class ServeConfig(Section):
    """The keys of a recipe that bear on serving."""

    env: EnvConfig
    sandbox: SandboxConfig = SandboxConfig()


def read_config(arguments: Sequence[str]) -> ServeConfig:
    """`arguments` are the environment, unless an override names it, and overrides."""
    base = {}
    if "=" not in arguments[0]:
        base, arguments = EnvConfig.model_validate(arguments[0]).model_dump(exclude_unset=True), arguments[1:]
    config = apply_overrides(ServeConfig, {"env": base}, arguments)
    if unused := _TRAINERS_KEYS & config.env.model_fields_set:
        raise InputError(f"env.{min(unused)} has no effect on a server. Set it in the recipe that trains.")
    return config


def serve(
    config: ServeConfig,
    *,
    host: str,
    port: int,
    sessions: int,
    idle: float,
    timeout: float,
    log: Callable[[str], None],
) -> None:
    """Until interrupted."""
    token = _token_for(host)
    if importlib.util.find_spec("openenv") is None:
        raise InputError(f"Serving needs the package openenv. {HOW_TO_INSTALL}")
    env = config.env
    # The server stops on either signal and then raises it again. This way the factory is closed after both.
    with (
        _terminate_as_interrupt(),
        _listen(host, port) as listener,
        open_host(env, config.sandbox, sessions=sessions, timeout=timeout) as environments,
    ):
        server = make_server(environments, idle=idle, token=token)
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        log(
            f"Serving {_name(env)} at {url} "
            f"for up to {environments.sessions} sessions{', to clients with the token' if token else ''}."
        )
        server.run([listener])


def import_openenv() -> None:
    """Without Gradio, which takes most of the time, for an optional web page that redink does not serve."""
    with hidden("gradio"):
        importlib.import_module("openenv.core.env_server")


def make_server(host: Host, *, idle: float, token: str | None) -> "uvicorn.Server":
    # These take seconds to import, so they come after all that can be refused.
    import_openenv()
    import uvicorn
    from openenv.core.env_server import create_fastapi_app, types
    from starlette.responses import JSONResponse

    from redink.compat.openenv.guard import Guard
    from redink.compat.openenv.session import Session, wire_types

    name = _name(host.env)
    about = types.EnvironmentMetadata(
        name=name,
        description=f"{name}, served by redink for up to {host.sessions} sessions at once.",
        version=metadata.version("redink"),
    )
    app = create_fastapi_app(
        partial(Session, host, about),
        *wire_types(host.traits),
        # With no session_timeout, which would count a step's own time. The guard ends idle sessions.
        concurrency_config=types.ConcurrencyConfig(max_concurrent_envs=host.sessions),
        env_name=name,
        mode="simulation",
    )
    app.add_exception_handler(Refused, lambda _, error: JSONResponse({"detail": str(error)}, 400))
    app.add_exception_handler(Failed, lambda _, error: JSONResponse({"detail": str(error)}, 500))
    return uvicorn.Server(
        uvicorn.Config(
            Guard(app, token=token, idle_seconds=idle, sessions=host.sessions),
            log_level="warning",
            ws_max_size=MAX_FRAME_BYTES,
            ws_per_message_deflate=False,
            ws_ping_timeout=None,  # a client that is busy, or waits for a long step, may not answer pings
            timeout_graceful_shutdown=_SECONDS_TO_STOP,
        )
    )


def _name(env: EnvConfig) -> str:
    return env.name or env.gym or str(env.use or "remote").rpartition(":")[2]


def _token_for(host: str) -> str | None:
    token = read_token()
    if not is_loopback(host) and len(token or "") < _SHORTEST_TOKEN:
        raise InputError(
            f"Other machines can reach --host '{host}', so clients must show a token. Set {TOKEN_VARIABLE} "
            f"to a secret of at least {_SHORTEST_TOKEN} characters, such as `openssl rand -hex 24` prints."
        )
    return token


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:
        raise InputError(f"Cannot listen there: {error}. Choose another --port or --host.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


@contextlib.contextmanager
def _terminate_as_interrupt() -> Iterator[None]:
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            yield
    finally:
        signal.signal(signal.SIGTERM, before)
