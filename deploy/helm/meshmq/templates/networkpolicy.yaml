{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "meshmq.selector" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "meshmq.nodeSelector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "meshmq.selector" . | nindent 14 }}
    {{- with .Values.networkPolicy.clientsFrom }}
    - from: {{ toJson . }}
      ports: [{port: 5550}, {port: 8080}, {port: 1883}, {port: 5672}]
    {{- end }}
    {{- with .Values.networkPolicy.linksFrom }}
    - from: {{ toJson . }}
      ports: [{port: 5551}]
    {{- end }}
{{- end }}
