# The operator's image, built from the Dockerfile. Worker pods pull it too, for the runtime.
image:
  repository: roundel
  # Defaults to the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent

# For the operator's pod. A job's pods use the pull secrets of their own template.
imagePullSecrets: []

crds:
  # Set this to false if you apply crds/ yourself. Uninstalling never removes the CRD or a job.
  install: true

# The keys of taints which say that a node is about to be taken away. Elastic jobs move off it.
noticeTaints:
  - aws-node-termination-handler/asg-lifecycle-termination
  - aws-node-termination-handler/scheduled-maintenance
  - aws-node-termination-handler/spot-itn
  - cloud.google.com/impending-node-termination
  - karpenter.sh/disrupted
  - karpenter.sh/disruption
  - remediator.kubernetes.azure.com/unschedulable
  - ToBeDeletedByClusterAutoscaler

# error, warn, info, debug or trace.
logLevel: info

resources:
  requests:
    cpu: 50m
    memory: 64Mi

podAnnotations: {}
podLabels: {}
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
