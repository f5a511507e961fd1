# Ray's cluster launcher, for an on-demand head and spot GPU workers on AWS.
# Create the roles of aws-roles.yaml, set the image and the region, then: ray up cluster/aws.yaml
cluster_name: calfnet
auth_mode: token
max_workers: 4
idle_timeout_minutes: 10

provider: {type: aws, region: eu-west-1, cache_stopped_nodes: false}
auth: {ssh_user: ubuntu}

docker:
  image: registry.example.com/calfnet
  container_name: calfnet
  run_options:
    - --user=root # The launcher mounts files as root.
    - --ulimit=nofile=65536
    - --env=AWS_EC2_METADATA_DISABLED=false # S3 is reached through each instance's role.
  worker_run_options: [--gpus=all]

# A private registry needs a login on each machine. For ECR:
# initialization_commands:
#   - aws ecr get-login-password --region REGION | docker login -u AWS --password-stdin REGISTRY

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0} # It runs drivers, and no trials.
    node_config:
      InstanceType: m6i.xlarge
      # Ray's default image has a driver for CUDA 11. This one has Docker and a current driver.
      ImageId: &ami resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      IamInstanceProfile: {Name: calfnet-head} # Ray's default role cannot give workers theirs.
      BlockDeviceMappings: &disk [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 256, Encrypted: true}}]
  gpu:
    min_workers: 0 # A sweep asks for as many as its trials need.
    max_workers: 4
    resources: {}
    node_config:
      InstanceType: g6.2xlarge
      ImageId: *ami
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: {Name: calfnet-worker}
      BlockDeviceMappings: *disk

# CALFNET_STORE and MLflow's variables, as lines of `export NAME=value`.
file_mounts: {/etc/calfnet.env: ~/.calfnet/cluster.env}

setup_commands: []
head_setup_commands: []
# The launcher sets one OpenMP thread, which every trial would inherit.
head_start_ray_commands:
  - ray stop
  - >-
    unset OMP_NUM_THREADS && . /etc/calfnet.env && cd /opt/calfnet &&
    ray start --head --port=6379
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - unset OMP_NUM_THREADS && . /etc/calfnet.env && ray start --address=$RAY_HEAD_IP:6379
