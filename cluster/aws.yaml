# Ray's cluster launcher, for an on-demand head and spot GPU workers on AWS.
# Set the image, the region and the workers' profile, then: ray up cluster/aws.yaml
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

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0} # It runs drivers, and no trials.
    node_config:
      InstanceType: m6i.xlarge
      BlockDeviceMappings: &disk [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 256, Encrypted: true}}]
  gpu:
    min_workers: 0 # A sweep asks for as many as its trials need.
    max_workers: 4
    resources: {}
    node_config:
      InstanceType: g6.2xlarge
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: {Name: calfnet-worker} # one that may read and write your bucket
      BlockDeviceMappings: *disk

# CALFNET_STORE and MLflow's variables, as lines of `export NAME=value`.
file_mounts: {/etc/calfnet.env: ~/.calfnet/cluster.env}

setup_commands: []
head_setup_commands: []
head_start_ray_commands:
  - ray stop
  - >-
    . /etc/calfnet.env && cd /opt/calfnet && ray start --head --port=6379
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - . /etc/calfnet.env && ray start --address=$RAY_HEAD_IP:6379
