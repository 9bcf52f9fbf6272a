# accelerate launch --config_file scripts/accelerate/one_node.yaml [--num_processes N] train.py ...
# accelerate only starts the ranks. Precision and sharding are the run's own keys: precision=, parallel=.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: "no"
num_machines: 1
num_processes: 8
main_process_ip: 127.0.0.1
main_process_port: 0 # any free one
