"""One client's environment, in the form that OpenEnv's server expects."""

import asyncio
import inspect
import json
import math
import uuid
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from dataclasses import asdict, dataclass
from typing import Any

from openenv.core.env_server import interfaces, types
from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError, model_validator
from pydantic_core import PydanticCustomError

from redink.compat.openenv.wire import SCHEMA_MARK, box, unbox
from redink.environments.protocol import Environment, Step, Supply
from redink.records import Task

_TAKEN = ("done", "reward", "metadata")  # fields that OpenEnv's observations have already
_ANY_VALUE = {
    "type": "object",
    "description": "The environment's own fields. What is no object goes in the one field `value`.",
}


class Refused(Exception):
    """The client asked for something out of turn, or with the wrong arguments."""


class Failed(Exception):
    """The environment raised."""


class _Open(types.Observation):
    model_config = ConfigDict(extra="allow")


class _Reset(BaseModel):
    model_config = ConfigDict(extra="allow")

    seed: StrictInt | None = None
    episode_id: str | None = Field(None, max_length=255)
    task: Task | None = None


def wire_types(supply: Supply) -> tuple[type[types.Action], type[types.Observation]]:
    """Classes that hold any fields, and publish and check those of the supply's own types."""
    own: Any = supply.action_type

    class Action(types.Action):
        model_config = ConfigDict(extra="allow")

        @model_validator(mode="after")
        def _fits(self) -> "Action":
            if own is not None and "parse" not in self.metadata:
                try:
                    # With no defaults added, so that the environment knows an action that it has parsed.
                    checked = own.model_validate(self.model_extra).model_dump(mode="json", exclude_unset=True)
                except ValidationError as error:
                    # As plain text: OpenEnv drops the session if it cannot write an error as JSON.
                    raise PydanticCustomError("action", "{flaws}", {"flaws": _flaws(error)}) from None
                self.__pydantic_extra__ = checked
            return self

        @classmethod
        def model_json_schema(cls, *_: Any, **__: Any) -> dict[str, Any]:
            return _schema(own, types.Action) | {SCHEMA_MARK: supply.rules._asdict()}

    class Observation(_Open):
        @classmethod
        def model_json_schema(cls, *_: Any, **__: Any) -> dict[str, Any]:
            return _schema(supply.observation_type, types.Observation)

    return Action, Observation


def _schema(own: Any, base: type[BaseModel]) -> dict[str, Any]:
    schema = _ANY_VALUE if own is None else own.model_json_schema()
    return schema | {"properties": schema.get("properties", {}) | base.model_json_schema()["properties"]}


def _flaws(error: ValidationError) -> str:
    return "; ".join(f"{'.'.join(map(str, flaw['loc']))}: {flaw['msg']}" for flaw in error.errors()[:5])


@dataclass(frozen=True, kw_only=True)
class Shared:
    """What a server's sessions have in common."""

    supply: Supply
    workers: Executor  # does all the environments' work, on as many threads as the supply allows
    about: types.EnvironmentMetadata
    render: Callable[[Any], str] | None  # in place of the environment's
    parse: Callable[[str], Any] | None


class Session(interfaces.Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    REQUIRES_SINGLE_THREAD_EXECUTOR = True  # OpenEnv's thread only makes and closes these, which is instant

    def __init__(self, shared: Shared) -> None:
        super().__init__()
        self._shared = shared
        self._environment: Environment | None = None  # made by the first reset: most requests need none
        self._state = types.State()
        self._playing = self._closed = False

    @property
    def state(self) -> types.State:
        return self._state

    def get_metadata(self) -> types.EnvironmentMetadata:
        return self._shared.about

    async def reset_async(self, seed: Any = None, episode_id: Any = None, **more: Any) -> _Open:
        return await self._work(lambda: self.reset(seed, episode_id, **more))

    async def step_async(self, action: types.Action, timeout_s: float | None = None, **_: Any) -> _Open:
        return await self._work(lambda: self.step(action))

    def reset(self, seed: Any = None, episode_id: Any = None, **more: Any) -> _Open:
        try:
            given = _Reset(seed=seed, episode_id=episode_id, **more)
        except ValidationError as error:
            raise Refused(f"reset cannot take this: {_flaws(error)}.") from None
        environment = self._environment = self._environment or self._shared.supply.new()
        arguments = {"seed": given.seed, "task": given.task, **(given.model_extra or {})}
        try:
            inspect.signature(environment.reset).bind(**arguments)
        except TypeError as error:
            raise Refused(f"reset {error}.") from None
        self._playing = False
        first = self._observe(environment, Step(observation=environment.reset(**arguments)))
        self._state = types.State(episode_id=given.episode_id or str(uuid.uuid4()), step_count=0)
        self._playing = True
        return first

    def step(self, action: types.Action, timeout_s: float | None = None, **_: Any) -> _Open:
        environment = self._environment
        if environment is None:
            raise Refused("There is no episode. Send reset first, over /ws: HTTP keeps no state.")
        if not self._playing:
            raise Refused("The episode is over. Send reset to start another.")
        if "parse" in action.metadata:
            return _Open(metadata=_parsed(self._shared.parse or environment.parse, action.metadata["parse"]))
        fields = action.model_extra or {}
        step = environment.step(dict(fields) if self._shared.supply.action_type else unbox(fields))
        self._state = self._state.model_copy(update={"step_count": self._state.step_count + 1})
        self._playing = not step.done
        return self._observe(environment, step)

    def close(self) -> None:
        """Does not wait, since OpenEnv may call this on its event loop."""
        environment, self._environment, self._closed = self._environment, None, True
        if environment is not None:
            self._shared.workers.submit(environment.close)

    def _observe(self, environment: Environment, step: Step) -> _Open:
        render = self._shared.render or environment.render
        return _observation(step, "" if step.done and step.observation is None else render(step.observation))

    async def _work(self, call: Callable[[], _Open]) -> _Open:
        if self._closed:  # by OpenEnv, to which a client that only asks for the state is idle
            raise Refused("The session was closed for being idle. Connect again.")

        def guarded() -> _Open:
            try:
                return call()
            except Refused:
                raise
            except (Exception, SystemExit) as error:
                words = f"The environment raised {type(error).__name__}: {error}"
                raise Failed(words.encode(errors="replace").decode()) from error

        return await asyncio.get_running_loop().run_in_executor(self._shared.workers, guarded)


def _parsed(parse: Callable[[str], Any], text: Any) -> dict[str, Any]:
    if not isinstance(text, str):
        raise Refused("metadata.parse must be text.")
    try:
        action = parse(text)
    except ValueError as error:
        return _as_json({"unreadable": str(error)})
    return _as_json({"action": action})


def _observation(step: Step, text: str) -> _Open:
    if not math.isfinite(step.reward):  # JSON would turn it into null, which clients read as 0
        raise ValueError(f"its reward is {step.reward}")
    fields = box(step.observation)
    metadata: dict[str, Any] = {
        "text": text,
        "passed": None if step.passed is None else bool(step.passed),
        "marks": [asdict(mark) for mark in step.marks],
        "message": step.message,
    }
    if displaced := {name: fields.pop(name) for name in _TAKEN if name in fields}:
        metadata["displaced"] = displaced
    ours = {"done": bool(step.done), "reward": float(step.reward), "metadata": metadata}
    return _Open(**_as_json(fields | ours))


def _as_json(value: Mapping[str, Any]) -> dict[str, Any]:
    """With numpy's values as plain ones, and without lone surrogates, which a tested program may print."""
    return json.loads(json.dumps(value, ensure_ascii=False, default=_plain).encode(errors="replace"))


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} cannot be sent as JSON")
