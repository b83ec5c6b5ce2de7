# accelerate launch --config_file examples/scaling/fsdp.yaml -m redink train RECIPE
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 1
num_processes: 8
fsdp_config:
  fsdp_version: 2
