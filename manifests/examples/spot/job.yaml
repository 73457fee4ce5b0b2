# Checkpoints and TensorBoard logs. Every worker mounts it, so it must be ReadWriteMany.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: spot
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 2Gi}
---
apiVersion: roundel.dev/v1
kind: HorovodJob
metadata:
  name: spot
spec:
  replicas: 3
  minReplicas: 1
  maxReplicas: 8
  checkpoint:
    volume: runs
    intervalSeconds: 30
  template:
    spec:
      initContainers:
        - name: tensorboard  # the stock image lacks it
          image: pytorch/pytorch:2.8.0-cuda12.8-cudnn9-runtime
          command: [python, -m, pip, install, --target, /packages, tensorboard]
          volumeMounts:
            - {name: packages, mountPath: /packages}
      containers:
        - name: train
          image: pytorch/pytorch:2.8.0-cuda12.8-cudnn9-runtime
          command: [python, /code/train.py, --data, /data, --logs, /runs/$(ROUNDEL_RUN_ID)/logs]
          env:
            - {name: PYTHONPATH, value: /packages}
          resources:
            requests: {cpu: 400m, memory: 1Gi}
          volumeMounts:
            - {name: code, mountPath: /code}
            - {name: packages, mountPath: /packages}
            - {name: data, mountPath: /data}
            - {name: runs, mountPath: /runs}
      volumes:
        - {name: code, configMap: {name: spot}}
        - {name: packages, emptyDir: {}}
        - {name: data, emptyDir: {}}
        - {name: runs, persistentVolumeClaim: {claimName: spot}}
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
            matchLabels: {roundel.dev/job: spot}
          maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
