"""Warm, confined provers behind one interface.

with ProverPool(SandboxConfig()) as pool, pool.lend(theorem) as prover:
    state = prover.run(prover.start(theorem), "intros n.")
    print(prover.goals(state).focused[0])
    prover.finish(prover.run(state, "lia."))
"""

from redink.domains.rocq.prover.interface import Prover, Rejected, State, Unavailable
from redink.domains.rocq.prover.pool import ProverPool
from redink.domains.rocq.prover.session import Goal, Goals, ProverLost

__all__ = ["Goal", "Goals", "Prover", "ProverLost", "ProverPool", "Rejected", "State", "Unavailable"]
