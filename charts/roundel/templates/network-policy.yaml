{{- /* A policy sees the port of the DNS pod, not of its Service, and on OpenShift that is 5353. */ -}}
{{- define "roundel.dnsRule" -}}
{"ports": [{"port": 53, "protocol": "UDP"}, {"port": 53, "protocol": "TCP"}, {"port": 5353, "protocol": "UDP"}, {"port": 5353, "protocol": "TCP"}]}
{{- end }}

{{- /* The operator adds a rule for each job's own pods. */}}
{{- define "roundel.workerEgress" -}}
{{- $namespace := dict "matchLabels" (dict "kubernetes.io/metadata.name" .Release.Namespace) }}
{{- $pods := dict "matchLabels" (include "roundel.selector" . | fromYaml) }}
{{- $operator := dict "to" (list (dict "namespaceSelector" $namespace "podSelector" $pods)) "ports" (list (dict "port" 8443)) }}
{{- concat (list $operator (include "roundel.dnsRule" . | fromJson)) (.Values.networkPolicy.workerEgress | default list) | toJson }}
{{- end }}

{{- $strict := dig "networkPolicy" "enabled" false .Values.AsMap }}
{{- if or $strict (dig "isolateOperator" true .Values.AsMap) }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "roundel.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "roundel.selector" . | nindent 6 }}
  policyTypes: [Ingress{{ if $strict }}, Egress{{ end }}]
  ingress:
    - ports: [{port: 8443}]
      {{- if $strict }}
      from:
        - namespaceSelector: {}
          podSelector:
            matchExpressions: [{key: roundel.dev/job, operator: Exists}]
        {{- range .Values.networkPolicy.hostNetworkWorkers }}
        - ipBlock: {cidr: {{ quote . }}}
        {{- end }}
      {{- end }}
    - ports: [{port: 8080}]
      {{- with dig "networkPolicy" "metricsFrom" nil .Values.AsMap }}
      from: {{ toJson . }}
      {{- else }}
      from:
        - podSelector: {}
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      {{- end }}
  {{- if $strict }}
  egress:
    - {{ include "roundel.dnsRule" . }}
    # No selector matches the API server.
    - ports:
        {{- range .Values.networkPolicy.apiServerPorts | default (list 443 6443) }}
        - port: {{ int . }}
        {{- end }}
  {{- end }}
{{- end }}
