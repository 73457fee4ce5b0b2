apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "roundel.metadata" . | nindent 2 }}
spec:
  # One operator at a time. Jobs train on while there is none.
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels:
      {{- include "roundel.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "roundel.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "roundel.name" . }}
      {{- range $field := list "imagePullSecrets" "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
      {{- with get $.Values $field }}
      {{ $field }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      containers:
        - name: operator
          image: {{ include "roundel.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy | quote }}
          args:
            - {{ print "--runtime-image=" (include "roundel.image" .) | quote }}
            - {{ print "--runtime-pull-policy=" .Values.image.pullPolicy | quote }}
            - --rendezvous-address={{ include "roundel.name" . }}.{{ .Release.Namespace }}.svc:8443
            - --ca-secret={{ include "roundel.name" . }}-ca
            - {{ print "--log-level=" .Values.logLevel | quote }}
            {{- range .Values.noticeTaints }}
            - {{ print "--notice-taint=" . | quote }}
            {{- end }}
          ports:
            - name: rendezvous
              containerPort: 8443
            - name: metrics
              containerPort: 8080
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
