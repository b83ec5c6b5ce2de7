"""OpenEnv in both directions: serving any environment, and training against any server."""
