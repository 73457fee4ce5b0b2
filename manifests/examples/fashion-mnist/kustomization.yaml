apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [job.yaml, volume.yaml]
configMapGenerator:
  - name: fashion-mnist
    files: [train.py]
    options: {disableNameSuffixHash: true}
