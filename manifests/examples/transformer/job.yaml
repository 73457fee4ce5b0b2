apiVersion: roundel.dev/v1
kind: HorovodJob
metadata:
  name: transformer
spec:
  replicas: 2
  template:
    spec:
      initContainers:
        - name: transformers  # the stock image lacks it
          image: pytorch/pytorch:2.8.0-cuda12.8-cudnn9-runtime
          command: [python, -m, pip, install, --target, /packages, transformers]
          volumeMounts:
            - {name: packages, mountPath: /packages}
      containers:
        - name: train
          image: pytorch/pytorch:2.8.0-cuda12.8-cudnn9-runtime
          # On the source of Python's own library. Mount a text of yours and add --text and --save.
          command: [python, /code/train.py, --model, openai-community/gpt2]
          env:
            - {name: PYTHONPATH, value: /packages}
            - {name: HF_HOME, value: /packages/models}
          resources:
            limits: {nvidia.com/gpu: 2}
          volumeMounts:
            - {name: packages, mountPath: /packages}
            - {name: code, mountPath: /code}
      volumes:
        - {name: packages, emptyDir: {}}
        - {name: code, configMap: {name: transformer}}
