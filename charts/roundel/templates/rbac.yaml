apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "roundel.metadata" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "roundel.clusterMetadata" . | nindent 2 }}
rules:
  # Delete, for ttlSecondsAfterFinished.
  - apiGroups: [roundel.dev]
    resources: [horovodjobs]
    verbs: [list, watch, delete]
  # Finalizers, because a job's pods block its foreground deletion.
  - apiGroups: [roundel.dev]
    resources: [horovodjobs/status, horovodjobs/finalizers]
    verbs: [update]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [services]
    verbs: [list, watch, create]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create, patch]
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "roundel.metadata" . | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [{{ include "roundel.name" . }}-ca]
    verbs: [get]
  # RBAC cannot limit a create to one name.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
{{- range $kind, $metadata := dict "ClusterRole" "roundel.clusterMetadata" "Role" "roundel.metadata" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  {{- include $metadata $ | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ include "roundel.name" $ }}
subjects:
  - kind: ServiceAccount
    name: {{ include "roundel.name" $ }}
    namespace: {{ $.Release.Namespace | quote }}
{{- end }}
