# The Dockerfile beside this file starts the server. docs/openenv.md says how to build and run it.
spec_version: 1
name: codefix
version: 0.1.0
type: space
runtime: fastapi
port: 8000
validation:
  reward:
    range: [0.0, 1.0]
    oracle_tolerance: 0.0
    floor_margin: 0.5
  resources:
    cpu: 2.0
    memory_mb: 4096
    disk_mb: 1024
    episode_timeout_s: 600.0
  capabilities:
    verifier:
      kind: reward_channel
  types:
    tags: [code]
