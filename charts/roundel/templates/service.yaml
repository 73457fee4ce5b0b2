apiVersion: v1
kind: Service
metadata:
  {{- include "roundel.metadata" . | nindent 2 }}
spec:
  selector:
    {{- include "roundel.selector" . | nindent 4 }}
  ports:
    - name: rendezvous
      port: 8443
      targetPort: rendezvous
    - name: metrics
      port: 8080
      targetPort: metrics
