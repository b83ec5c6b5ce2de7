"""Many turns: the protocol that an environment follows, finding one, and playing it. No torch."""
