import pytest

from redink.config import SandboxConfig
from redink.domains.rocq.reward import ProofVerifier


@pytest.fixture(scope="session")
def verifier(coq):
    """The reward as training uses it."""
    made = ProofVerifier({}, SandboxConfig(workers=1, timeout=5))
    yield made
    made.close()


@pytest.fixture
def make_verifier(coq):
    made = []

    def make(options=None, **sandbox):
        made.append(ProofVerifier(options or {}, SandboxConfig(workers=1, **sandbox)))
        return made[-1]

    yield make
    for verifier in made:
        verifier.close()
