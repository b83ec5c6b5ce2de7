"""The win rate that is left when the answers are equally long."""

from collections.abc import Sequence

import numpy as np

from redink.evaluation.stats import Interval, Z

# Of a and b, to keep them finite when one side always wins. A tight one on b would credit length to a.
_PRIOR_SD = np.array([4.0, 100.0])


def length_controlled(
    preferences: Sequence[float], longer_by: Sequence[float], weights: Sequence[float]
) -> Interval:
    """Fits logit(preference) = a + b tanh(longer_by / its spread), and gives the rate at longer_by = 0.

    This is the model of Dubois et al. 2024 without its term for each prompt's difficulty, which needs the
    results of many models. The interval comes from the fit's curvature, so it is wide where length and
    winning cannot be told apart. The weights of one prompt's pairs should add up to 1.
    """
    won, gaps, weight = (np.asarray(values, dtype=float) for values in (preferences, longer_by, weights))
    columns = np.stack([np.ones_like(gaps), np.tanh(gaps / (gaps.std() or 1.0))], axis=1)
    fit = np.zeros(2)
    for _ in range(100):  # Newton's method
        chance = _logistic(columns @ fit)
        curvature = (columns.T * weight * chance * (1 - chance)) @ columns + np.diag(_PRIOR_SD**-2)
        step = np.linalg.solve(curvature, columns.T @ (weight * (won - chance)) - fit / _PRIOR_SD**2)
        fit += step / max(1.0, float(np.abs(step).max()))
        if np.abs(step).max() < 1e-10:
            break
    margin = Z * np.sqrt(np.linalg.inv(curvature)[0, 0])
    return Interval(*map(float, _logistic(fit[0] + np.array([0, -margin, margin]))))


def _logistic(logits: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(logits / 2)) / 2
