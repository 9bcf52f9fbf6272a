# Run on every node, each with its own --machine_rank and with node 0's --main_process_ip: see ../slurm.sbatch.
# accelerate only starts the ranks. Precision and sharding are the run's own keys: precision=, parallel=.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: "no"
num_machines: 2
num_processes: 16 # over all nodes
main_process_port: 29500
rdzv_backend: static
same_network: true
