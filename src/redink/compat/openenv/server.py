"""`redink serve`: any environment behind OpenEnv's own server."""

import contextlib
import importlib.util
import signal
import socket
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import metadata
from typing import TYPE_CHECKING

from redink.compat.openenv.wire import (
    HOW_TO_INSTALL,
    MAX_FRAME_BYTES,
    TOKEN_VARIABLE,
    is_loopback,
    read_token,
)
from redink.config import EnvConfig, SandboxConfig, Section
from redink.environments.catalog import open_supply
from redink.environments.protocol import Supply
from redink.errors import InputError
from redink.plugins import load_function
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
    config: ServeConfig, *, host: str, port: int, sessions: int, idle: float, say: Callable[[str], None]
) -> None:
    """Until interrupted."""
    token = _token_for(host)
    if importlib.util.find_spec("openenv") is None:
        raise InputError(f"Serving needs the package openenv. {HOW_TO_INSTALL}")
    env = config.env
    # The server stops on either signal and then raises it again. This way the supply is closed after both.
    with _terminate_as_interrupt(), open_supply(env, config.sandbox) as supply, _listen(host, port) as door:
        sessions = min(sessions, supply.capacity or sessions)
        with open_server(supply, env, sessions=sessions, idle=idle, token=token) as server:
            url = f"http://{f'[{host}]' if ':' in host else host}:{door.getsockname()[1]}"
            say(
                f"Serving {_name(env)} at {url} "
                f"for up to {sessions} sessions{', to clients with the token' if token else ''}."
            )
            server.run([door])


@contextlib.contextmanager
def open_server(
    supply: Supply, env: EnvConfig, *, sessions: int, idle: float, token: str | None
) -> Iterator["uvicorn.Server"]:
    render, parse = (load_function(use) if use else None for use in (env.render, env.parse))
    # These take seconds to import, so they come after all that can be refused.
    import uvicorn
    from openenv.core.env_server import create_fastapi_app, types
    from starlette.responses import JSONResponse

    from redink.compat.openenv.guard import Guard
    from redink.compat.openenv.session import Failed, Refused, Session, Shared, wire_types

    name = _name(env)
    about = types.EnvironmentMetadata(
        name=name,
        description=f"{name}, served by redink for up to {sessions} sessions at once.",
        version=metadata.version("redink"),
    )
    with ThreadPoolExecutor(supply.threads, thread_name_prefix="redink-serve") as workers:
        app = create_fastapi_app(
            partial(Session, Shared(supply=supply, workers=workers, about=about, render=render, parse=parse)),
            *wire_types(supply),
            # The guard ends idle sockets first. This is for sessions that were made over /mcp and have none.
            concurrency_config=types.ConcurrencyConfig(
                max_concurrent_envs=sessions, session_timeout=idle * 2
            ),
            env_name=name,
            mode="simulation",
        )
        app.add_exception_handler(Refused, lambda _, error: JSONResponse({"detail": str(error)}, 400))
        app.add_exception_handler(Failed, lambda _, error: JSONResponse({"detail": str(error)}, 500))
        yield uvicorn.Server(
            uvicorn.Config(
                Guard(app, token=token, idle_seconds=idle),
                log_level="warning",
                ws_max_size=MAX_FRAME_BYTES,
                ws_per_message_deflate=False,
                ws_ping_timeout=idle,  # a trainer that is busy may be slow to answer a ping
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
    try:
        door = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        raise InputError(f"Cannot listen there: {error}. Choose another --port or --host.") from None
    door.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return door


@contextlib.contextmanager
def _terminate_as_interrupt() -> Iterator[None]:
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            yield
    finally:
        signal.signal(signal.SIGTERM, before)
