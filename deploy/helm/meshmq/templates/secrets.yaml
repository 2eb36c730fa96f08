{{- /* Both Secrets are kept after an uninstall, as the release's volumes are. */}}
{{- if not .Values.existingSecret }}
{{- $held := (lookup "v1" "Secret" .Release.Namespace (include "meshmq.secret" .)).data }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "meshmq.secret" . }}
  labels: {{- include "meshmq.selector" . | nindent 4 }}
  annotations: {helm.sh/resource-policy: keep}
data:
  {{- range list "secret" "admin-password" "metrics-token" }}
  {{ . }}: {{ get ($held | default dict) . | default (randAlphaNum 40 | b64enc) }}
  {{- end }}
{{- end }}
{{- if not .Values.tls.existingSecret }}
{{- $held := (lookup "v1" "Secret" .Release.Namespace (include "meshmq.tlsSecret" .)).data }}
---
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  name: {{ include "meshmq.tlsSecret" . }}
  labels: {{- include "meshmq.selector" . | nindent 4 }}
  annotations: {helm.sh/resource-policy: keep}
data:
  {{- if $held }}
  {{- toYaml $held | nindent 2 }}
  {{- else }}
  {{- $authority := genCA (printf "%s authority" .Release.Name) 3650 }}
  {{- $hosts := list (printf "*.%s" (include "meshmq.domain" .)) (include "meshmq.host" .) .Release.Name "localhost" }}
  {{- $issued := genSignedCert .Release.Name nil $hosts 3650 $authority }}
  ca.crt: {{ b64enc $authority.Cert }}
  tls.crt: {{ b64enc $issued.Cert }}
  tls.key: {{ b64enc $issued.Key }}
  {{- end }}
{{- end }}
