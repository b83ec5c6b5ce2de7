# accelerate launch --config_file examples/scaling/ddp.yaml -m redink train RECIPE
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 8
