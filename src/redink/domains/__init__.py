"""One folder a domain, each with a `DOMAIN`. The core finds them by name and imports none."""
