"""Checking a finished proof again in a fresh compiler, which shares no state with the warm prover."""

from collections.abc import Sequence

from redink.config import SandboxConfig
from redink.domains.rocq.prover import ProverLost, State
from redink.domains.rocq.prover.installation import launch
from redink.domains.rocq.prover.interface import LOADING_SECONDS
from redink.sandbox.meter import OverLimit, TimedOut


def replay(finished: State, compiler: Sequence[str], sandbox: SandboxConfig) -> str | None:
    """The compiler's complaint, if it has one. It is given the accepted sentences, never the raw answer."""
    source = "\n".join([*finished.document, "Qed.", *finished.theorem.closing, ""])
    program = launch(compiler, ["-noglob", "Top.v"], sandbox, {"Top.v": source})
    try:
        program.meter.allow(LOADING_SECONDS + 2 * sandbox.timeout)
        while program.receive():
            pass  # what a proof prints decides nothing
    except (TimedOut, OverLimit):
        raise ProverLost("the fresh compiler did not finish") from None
    finally:
        code = program.close()
    complaint = " ".join(program.last_words.rpartition("Error:")[2].split())
    if code not in (0, 1):
        raise ProverLost(f"the fresh compiler ended with exit code {code}. {complaint}".strip())
    return f"a fresh compiler rejects the proof: {complaint}" if code else None
