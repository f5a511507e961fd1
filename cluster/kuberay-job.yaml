# One sweep on a cluster of its own, which ends with it. It needs what kuberay-cluster.yaml needs.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: calfnet-sweep
spec:
  entrypoint: jobs/prune_sweep.py --data barn
  backoffLimit: 3 # After a lost head, the same command goes on from the store.
  activeDeadlineSeconds: 604800
  shutdownAfterJobFinishes: true
  rayClusterSpec:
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
