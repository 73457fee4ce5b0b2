# Every worker mounts this, so on several nodes its storage class must offer ReadWriteMany.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: fashion-mnist
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 1Gi}
