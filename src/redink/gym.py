"""Importing this registers our environments with Gymnasium: `gymnasium.make("redink.gym:Repro-v0")`."""

import gymnasium

gymnasium.register("Repro-v0", entry_point="redink.domains.repro.menu:ReproMenu")
