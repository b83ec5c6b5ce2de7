"""miniF2F and the built-in suite, each with the automatic tactics as its baseline."""

from redink.registry import Benchmark, Download

_AUTOMATIC = (
    *("auto", "easy", "eauto", "tauto", "intuition", "firstorder", "congruence"),
    *("lia", "nia", "lra", "nra", "ring", "field"),
)
BASELINE = tuple(f"intros; {tactic}." for tactic in _AUTOMATIC)

_MINIF2F = Download(
    url="https://github.com/LLM4Rocq/miniF2F-rocq/archive/b60affae5d9b81eb097424e3143c40165ccbe97b.tar.gz",
    sha256="6c3afd6b4bcf6fba0b539fd8905a757d20e3506ea909ebf6963a8b06b86bfe3a",
)

BENCHMARKS = (
    Benchmark(name="minif2f", source=_MINIF2F, split="test", size=244, baseline=BASELINE),
    Benchmark(name="rocq", source="builtin:rocq", split="test", baseline=BASELINE),
)
