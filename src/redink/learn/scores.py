"""From the verifiers' scores to the scores that are learned from."""

import math
from collections.abc import Sequence

from redink.config import ScoreConfig
from redink.rollout.episode import Episode


class ScoreShaper:
    def __init__(self, config: ScoreConfig) -> None:
        self._config = config
        self.statistics = [0.0, 0.0, 0.0]  # of every score so far: count, mean, sum of squared deviations

    def penalized(self, episode: Episode) -> float:
        return (episode.score or 0.0) - self._config.no_end_penalty * _is_unfinished(episode)

    def shape(self, episodes: Sequence[Episode]) -> list[float]:
        scores = [self.penalized(episode) for episode in episodes]
        if self._config.normalize:
            count, mean, squares = self.statistics
            for score in scores:
                count, deviation = count + 1, score - mean
                mean += deviation / count
                squares += deviation * (score - mean)
            self.statistics = [count, mean, squares]
            scores = [(score - mean) / (math.sqrt(squares / count) + 1e-8) for score in scores]
        bound = self._config.clip or math.inf
        return [min(max(score, -bound), bound) for score in scores]


def _is_unfinished(episode: Episode) -> bool:
    """An empty answer counts too, or the penalty would make saying nothing better than trying."""
    turn = episode.turns[-1]
    return turn.stop == "length" or not turn.answer[turn.spans[0][0] :].strip()
