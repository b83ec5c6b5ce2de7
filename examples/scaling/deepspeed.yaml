# accelerate launch --config_file examples/scaling/deepspeed.yaml -m redink train RECIPE
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_machines: 1
num_processes: 8
deepspeed_config:
  zero_stage: 2
  deepspeed_multinode_launcher: standard
