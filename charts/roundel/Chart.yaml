apiVersion: v2
name: roundel
description: Runs Horovod training jobs on Kubernetes
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
