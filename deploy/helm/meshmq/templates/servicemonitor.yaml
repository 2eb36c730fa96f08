{{- if .Values.serviceMonitor.enabled }}
# The monitor takes even the user's name from a Secret.
apiVersion: v1
kind: Secret
metadata:
  name: {{ .Release.Name }}-scraper
  labels: {{- include "meshmq.selector" . | nindent 4 }}
stringData: {user: admin}
---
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
      basicAuth:
        username: {name: {{ .Release.Name }}-scraper, key: user}
        password: {name: {{ include "meshmq.secret" . }}, key: admin-password}
      {{- if .Values.tls.clients }}
      scheme: https
      tlsConfig:
        serverName: {{ include "meshmq.host" . }}
        ca: {secret: {name: {{ include "meshmq.tlsSecret" . }}, key: ca.crt}}
      {{- end }}
{{- end }}
