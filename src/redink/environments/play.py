"""Playing many episodes at once. An environment's failure costs its own episode and no other."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TypeVar

from redink.config import EnvConfig, SandboxConfig
from redink.environments.catalog import open_supply
from redink.environments.game import Game
from redink.environments.protocol import Supply
from redink.environments.seeds import is_bare_seed
from redink.errors import InputError
from redink.plugins import describe_function, load_function
from redink.records import Attempt, Task, Verdict
from redink.terminal import note
from redink.verifiers.caller import Caller

T = TypeVar("T")

_NONSENSE_PAYS = (
    "An episode scored below 0, which is what turns with no readable action earn, so the model may learn to "
    "write those. Set unreadable_reward below 0, on your class or in env.options."
)
_NO_PASS = (
    "An episode ended with no `passed`, while one that is cut off counts as failed, so pass@1 means nothing. "
    "Say when one passes (Step.passed, or env.options.pass_at), or set can_pass to false."
)


class Table:
    def __init__(self, supply: Supply, env: EnvConfig, *, timeout: float = 300) -> None:
        self._supply = supply
        self._caller = Caller(
            str(env.name or env.gym or env.url or describe_function(env.use)), timeout, "environment"
        )
        self._seats = min(filter(None, (env.episodes, supply.capacity)))
        self.max_observation_tokens = env.max_observation_tokens
        self._advised: set[str] = set()
        self._new_game = partial(
            Game,
            max_turns=env.max_turns,
            rules=supply.rules,
            render=load_function(env.render) if env.render else None,
            parse=load_function(env.parse) if env.parse else None,
        )

    def waves(self, items: Sequence[T]) -> Iterator[Sequence[T]]:
        """As many at a time as may be open at once."""
        return (items[start : start + self._seats] for start in range(0, len(items), self._seats))

    @contextmanager
    def games(self, tasks: Sequence[Task]) -> Iterator[list[Game]]:
        games = [self._new_game(task) for task in tasks]
        try:
            self._each([(game, partial(game.begin, self._supply.new)) for game in games])
            yield games
        finally:
            self._run([game.close for game in games])

    def act(self, turns: Sequence[tuple[Game, str]]) -> None:
        self._each([(game, partial(game.act, text)) for game, text in turns])

    def replay(self, attempts: Sequence[Attempt]) -> list[Verdict]:
        """The verdicts' marks are those on the last turn, which is an attempt's `answer`."""
        verdicts = []
        for wave in self.waves(attempts):
            scripts = [attempt.turns or [attempt.answer] for attempt in wave]
            with self.games([attempt.task for attempt in wave]) as games:
                for turn in range(max(map(len, scripts))):
                    going = zip(games, scripts, strict=True)
                    self.act([(game, s[turn]) for game, s in going if turn < len(s) and not game.is_over])
            for game, script in zip(games, scripts, strict=True):
                verdict = game.verdict()
                verdicts.append(
                    replace(verdict, marks=[m for m in verdict.marks if m.turn == len(script) - 1])
                )
        return verdicts

    def demonstrate(self, tasks: Sequence[Task]) -> Iterator[tuple[Game, list[str]]]:
        """Each task as the environment's expert plays it, and what the expert wrote."""
        for wave in self.waves(tasks):
            with self.games(wave) as games:
                scripts: dict[Game, list[str]] = {game: [] for game in games}
                while going := [game for game in games if not game.is_over]:
                    self._each([(game, partial(_follow_expert, game, scripts[game])) for game in going])
            for game, script in scripts.items():
                if game.failure or not script:
                    why = game.failure or "its `demonstrate` returned None"
                    raise InputError(
                        f"The environment has no episode to teach for task {game.task.id}: {why}. "
                        "Have `demonstrate` return the expert's next turn."
                    )
                yield game, script

    def try_out(self, task: Task, *, expert: bool) -> None:
        """Refuse an environment that cannot start, before any weights load."""
        with self.games([task]) as (game,):
            if game.failure:
                raise InputError(f"Task {task.id} could not be started: {game.failure}. Fix the environment.")
        if expert:
            next(self.demonstrate([task]))

    def advise(self, verdicts: Sequence[Verdict]) -> None:
        """Say once if a model's episodes show that the environment's rules do not suit it."""
        rules, graded = self._supply.rules, [verdict for verdict in verdicts if verdict.score is not None]
        holds = {
            _NONSENSE_PAYS: not rules.unreadable_reward and any((v.score or 0) < 0 for v in graded),
            _NO_PASS: rules.can_pass and any(v.passed is None for v in graded),
        }
        for advice in holds:
            if holds[advice] and advice not in self._advised:
                self._advised.add(advice)
                note(advice)

    def _each(self, jobs: Sequence[tuple[Game, Callable[[], None]]]) -> None:
        for (game, _), error in zip(jobs, self._run([job for _, job in jobs]), strict=True):
            if error is not None:
                game.failure = f"the environment raised {type(error).__name__}: {error}"

    def _run(self, jobs: Sequence[Callable[[], None]]) -> list[BaseException | None]:
        """What each job raised. Supplies that work on several threads keep time limits of their own."""
        if self._supply.threads == 1:
            return self._caller.run(jobs)
        pool = ThreadPoolExecutor(self._supply.threads)
        try:
            return [future.exception() for future in [pool.submit(job) for job in jobs]]
        finally:
            pool.shutdown(cancel_futures=True)


def _follow_expert(game: Game, script: list[str]) -> None:
    if (text := game.env.demonstrate()) is None:
        game.cut("the expert stopped")
    else:
        script.append(text)
        game.act(text)


@contextmanager
def open_table(
    env: EnvConfig,
    sandbox: SandboxConfig,
    tasks: Sequence[Task],
    *,
    timeout: float = 300,
    supply: Supply | None = None,
) -> Iterator[Table]:
    with supply or open_supply(env, sandbox) as supply:
        supply.prepare([task for task in tasks if not is_bare_seed(task)])
        yield Table(supply, env, timeout=timeout)


def replay(supply: Supply, attempts: Sequence[Attempt]) -> list[Verdict]:
    """For a domain's check, which has a supply of its own and no recipe."""
    longest = max((len(attempt.turns) for attempt in attempts), default=0)
    return Table(supply, EnvConfig(use=supply.new, max_turns=longest + 1)).replay(attempts)
