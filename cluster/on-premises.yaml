# Ray's cluster launcher, for machines of your own that have Docker and take your SSH key.
# Workers also need NVIDIA's container toolkit, and its driver 580 or later.
# Set the image, the addresses and the user, then: ray up cluster/on-premises.yaml
cluster_name: calfnet
auth_mode: token

provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11, 192.0.2.12]
min_workers: 2
max_workers: 2
auth: {ssh_user: ubuntu, ssh_private_key: ~/.ssh/id_ed25519}

docker:
  image: registry.example.com/calfnet
  container_name: calfnet
  run_options: [--user=root, --ulimit=nofile=65536] # The launcher mounts files as root.
  worker_run_options: [--gpus=all] # Remove it for workers that have no GPU.

# The store's and MLflow's variables, as lines of `export NAME=value`.
file_mounts: {/etc/calfnet.env: ~/.calfnet/cluster.env}

# The launcher sets one OpenMP thread, which every trial would inherit.
head_start_ray_commands:
  - ray stop
  - >-
    unset OMP_NUM_THREADS && . /etc/calfnet.env && cd /opt/calfnet &&
    ray start --head --port=6379 --num-cpus=0 --num-gpus=0
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - unset OMP_NUM_THREADS && . /etc/calfnet.env && ray start --address=$RAY_HEAD_IP:6379
