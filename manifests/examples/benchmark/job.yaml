apiVersion: roundel.dev/v1
kind: HorovodJob
metadata:
  name: benchmark
spec:
  replicas: 2
  backoffLimit: 0
  template:
    spec:
      # One worker on each node, so that the network is measured.
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector: {matchLabels: {roundel.dev/job: benchmark}}
      containers:
        - name: train
          image: pytorch/pytorch:2.8.0-cuda12.8-cudnn9-runtime
          # With a limit on nvidia.com/gpu, it measures NCCL.
          command: [python, /code/measure.py]
          volumeMounts:
            - {name: code, mountPath: /code}
      volumes:
        - {name: code, configMap: {name: benchmark}}
