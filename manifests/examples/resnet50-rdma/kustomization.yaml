# The ResNet-50 job over InfiniBand or RoCE. The resource's name is that of your RDMA device plugin, and
# the image needs the RDMA user libraries (libibverbs and its providers).
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../resnet50]
patches:
  - target: {kind: HorovodJob}
    options: {allowNameChange: true}
    patch: |
      - {op: replace, path: /metadata/name, value: resnet50-rdma}
      - {op: replace, path: /spec/template/spec/containers/0/image, value: your-pytorch-with-rdma}
      - {op: add, path: /spec/template/spec/containers/0/resources/limits/rdma~1hca_shared_devices_a, value: 1}
      - {op: add, path: /spec/template/spec/containers/0/securityContext, value: {capabilities: {add: [IPC_LOCK]}}}
      # Fail, rather than fall back to TCP unnoticed.
      - {op: add, path: /spec/template/spec/containers/0/env/-, value: {name: NCCL_NET, value: IB}}
