# Checkpoints, and what the script writes. Every worker mounts it, so it must be ReadWriteMany.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: lightning
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 2Gi}
---
apiVersion: roundel.dev/v1
kind: HorovodJob
metadata:
  name: lightning
spec:
  replicas: 4
  minReplicas: 1
  maxReplicas: 8
  checkpoint:
    volume: runs
    intervalSeconds: 30
  template:
    spec:
      initContainers:
        - name: packages  # the stock image lacks them
          image: pytorch/pytorch:2.13.0-cuda12.6-cudnn9-runtime
          command: [python, -m, pip, install, --user, --break-system-packages, lightning==2.6.*]
          env:
            - {name: PYTHONUSERBASE, value: /packages}
          volumeMounts:
            - {name: packages, mountPath: /packages}
      containers:
        - name: train
          image: pytorch/pytorch:2.13.0-cuda12.6-cudnn9-runtime
          command: [python, /code/train.py, --data, /data, --output, /runs/$(ROUNDEL_RUN_ID)/output]
          env:
            - {name: PYTHONUSERBASE, value: /packages}
          resources:
            requests: {cpu: 400m, memory: 1500Mi}
          volumeMounts:
            - {name: code, mountPath: /code}
            - {name: packages, mountPath: /packages}
            - {name: data, mountPath: /data}
            - {name: runs, mountPath: /runs}
      volumes:
        - {name: code, configMap: {name: lightning}}
        - {name: packages, emptyDir: {}}
        - {name: data, emptyDir: {}}
        - {name: runs, persistentVolumeClaim: {claimName: lightning}}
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
            matchLabels: {roundel.dev/job: lightning}
          maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
