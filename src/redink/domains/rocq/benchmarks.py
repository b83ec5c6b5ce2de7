"""miniF2F and the built-in suite, each with the automatic tactics as its baseline."""

from redink.registry import Benchmark

_AUTOMATIC = (
    *("auto", "easy", "eauto", "tauto", "intuition", "firstorder", "congruence"),
    *("lia", "nia", "lra", "nra", "ring", "field"),
)
BASELINE = tuple(f"intros; {tactic}." for tactic in _AUTOMATIC)

BENCHMARKS = (
    Benchmark(name="minif2f", source="minif2f", split="test", size=244, baseline=BASELINE),
    Benchmark(name="rocq", source="builtin:rocq", split="test", baseline=BASELINE),
)
