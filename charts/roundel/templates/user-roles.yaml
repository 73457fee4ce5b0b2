{{- /* Whoever may see or make pods in a namespace may do the same with HorovodJobs. */}}
{{- range $role := list "view" "edit" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "roundel.name" $ }}-{{ $role }}
  labels:
    {{- include "roundel.labels" $ | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-{{ $role }}: "true"
rules:
  - apiGroups: [roundel.dev]
    {{- if eq $role "view" }}
    resources: [horovodjobs, horovodjobs/status, horovodjobs/scale]
    verbs: [get, list, watch]
    {{- else }}
    resources: [horovodjobs, horovodjobs/scale]
    verbs: [create, update, patch, delete, deletecollection]
    {{- end }}
{{- end }}
