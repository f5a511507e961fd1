# A standing cluster, for KubeRay 1.6 or later. Set the image, and put the store's and MLflow's
# variables in a Secret: kubectl create secret generic calfnet --from-env-file=FILE
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: calfnet
spec:
  rayVersion: "2.61.0"
  authOptions: {mode: token}
  enableInTreeAutoscaling: true
  autoscalerOptions: {version: v2, idleTimeoutSeconds: 600}
  headGroupSpec:
    rayStartParams: {num-cpus: "0", num-gpus: "0"} # It runs drivers, and no trials.
    template:
      spec:
        containers:
          - name: head
            image: registry.example.com/calfnet
            envFrom: [{secretRef: {name: calfnet}}]
            resources:
              limits: {cpu: "4", memory: 16Gi}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 0 # A sweep asks for as many as its trials need.
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {}
      template:
        spec:
          tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
          containers:
            - name: worker
              image: registry.example.com/calfnet
              envFrom: [{secretRef: {name: calfnet}}]
              resources:
                limits: {cpu: "7", memory: 28Gi, nvidia.com/gpu: "1"}
