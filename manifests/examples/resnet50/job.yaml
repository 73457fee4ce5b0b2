apiVersion: roundel.dev/v1
kind: HorovodJob
metadata:
  name: resnet50
spec:
  replicas: 2
  template:
    spec:
      containers:
        - name: train
          image: pytorch/pytorch:2.8.0-cuda12.8-cudnn9-runtime
          # On random images, which measures the cluster. Mount ImageNet and add --data to train.
          command: [python, /code/train.py]
          env:
            - {name: ROUNDEL_REQUIRE_NCCL, value: "1"}
          resources:
            limits: {nvidia.com/gpu: 4}  # one process for each
          volumeMounts:
            - {name: code, mountPath: /code}
      volumes:
        - {name: code, configMap: {name: resnet50}}
