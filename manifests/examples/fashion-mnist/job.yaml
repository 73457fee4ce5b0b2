apiVersion: roundel.dev/v1
kind: HorovodJob
metadata:
  name: fashion-mnist
spec:
  replicas: 3
  template:
    spec:
      containers:
        - name: train
          image: pytorch/pytorch:2.8.0-cuda12.8-cudnn9-runtime  # a stock image, with no Horovod in it
          command: [python, /code/train.py, --data, /data, --model, /models/fashion-mnist.pt]
          resources:
            requests: {cpu: 500m, memory: 1Gi}
          volumeMounts:
            - {name: code, mountPath: /code}
            - {name: data, mountPath: /data}
            - {name: models, mountPath: /models}
      volumes:
        - {name: code, configMap: {name: fashion-mnist}}
        - {name: data, emptyDir: {}}
        - {name: models, persistentVolumeClaim: {claimName: fashion-mnist}}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {roundel.dev/job: fashion-mnist}
