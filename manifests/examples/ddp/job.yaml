# Checkpoints. Every worker mounts it, so it must be ReadWriteMany.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: ddp
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 2Gi}
---
apiVersion: roundel.dev/v1
kind: HorovodJob
metadata:
  name: ddp
spec:
  replicas: 3
  minReplicas: 1
  maxReplicas: 8
  checkpoint:
    volume: runs
    intervalSeconds: 30
  template:
    spec:
      containers:
        - name: train
          image: pytorch/pytorch:2.13.0-cuda12.6-cudnn9-runtime
          command: [python, /code/train.py, --data, /data]
          resources:
            requests: {cpu: 400m, memory: 1Gi}
          volumeMounts:
            - {name: code, mountPath: /code}
            - {name: data, mountPath: /data}
            - {name: runs, mountPath: /runs}
      volumes:
        - {name: code, configMap: {name: ddp}}
        - {name: data, emptyDir: {}}
        - {name: runs, persistentVolumeClaim: {claimName: ddp}}
      # Spot nodes of Karpenter, EKS, GKE or AKS where there are any, and spread, so that one node is not all.
      tolerations:
        - {key: cloud.google.com/gke-spot, operator: Exists}
        - {key: kubernetes.azure.com/scalesetpriority, operator: Exists}
      affinity:
        nodeAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 50
              preference:
                matchExpressions: [{key: karpenter.sh/capacity-type, operator: In, values: [spot]}]
            - weight: 50
              preference:
                matchExpressions: [{key: eks.amazonaws.com/capacityType, operator: In, values: [SPOT]}]
            - weight: 50
              preference:
                matchExpressions: [{key: cloud.google.com/gke-spot, operator: In, values: ["true"]}]
            - weight: 50
              preference:
                matchExpressions: [{key: kubernetes.azure.com/scalesetpriority, operator: In, values: [spot]}]
      topologySpreadConstraints:
        - labelSelector:
            matchLabels: {roundel.dev/job: ddp}
          maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
