{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ .Release.Name }}
  labels: {{ toJson (merge (include "meshmq.selector" . | fromYaml) .Values.serviceMonitor.labels) }}
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: {{- include "meshmq.nodeSelector" . | nindent 6 }}
  endpoints:
    - port: http
      authorization:
        credentials: {name: {{ include "meshmq.secret" . }}, key: metrics-token}
      {{- if .Values.tls.clients }}
      scheme: https
      tlsConfig:
        serverName: {{ include "meshmq.host" . }}
        ca: {secret: {name: {{ include "meshmq.tlsSecret" . }}, key: ca.crt}}
      {{- end }}
{{- end }}
