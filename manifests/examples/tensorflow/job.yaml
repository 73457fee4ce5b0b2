apiVersion: roundel.dev/v1
kind: HorovodJob
metadata:
  name: tensorflow
spec:
  replicas: 2
  minReplicas: 1
  maxReplicas: 4
  template:
    spec:
      containers:
        - name: train
          image: tensorflow/tensorflow:2.22.0  # a stock image, with no Horovod in it
          command: [python, /code/train.py]
          resources:
            requests: {cpu: 500m, memory: 1Gi}
          volumeMounts:
            - {name: code, mountPath: /code}
      volumes:
        - {name: code, configMap: {name: tensorflow}}
