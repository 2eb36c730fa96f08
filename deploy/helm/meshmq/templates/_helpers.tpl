{{- define "meshmq.selector" -}}
app.kubernetes.io/name: meshmq
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "meshmq.nodeSelector" -}}
{{ include "meshmq.selector" . }}
app.kubernetes.io/component: node
{{- end }}

{{- define "meshmq.domain" -}}
{{ .Release.Name }}-nodes.{{ .Release.Namespace }}.svc.{{ .Values.clusterDomain }}
{{- end }}

{{/* The pods' host names, from number 0, with commas between. */}}
{{- define "meshmq.peers" -}}
{{- $peers := list }}
{{- range until (int .Values.replicas) }}
  {{- $peers = append $peers (printf "%s-%d.%s" $.Release.Name . (include "meshmq.domain" $)) }}
{{- end }}
{{- join "," $peers }}
{{- end }}

{{- define "meshmq.host" -}}
{{ .Release.Name }}.{{ .Release.Namespace }}.svc.{{ .Values.clusterDomain }}
{{- end }}

{{- define "meshmq.secret" -}}
{{ .Values.existingSecret | default (printf "%s-secrets" .Release.Name) }}
{{- end }}

{{- define "meshmq.tlsSecret" -}}
{{ .Values.tls.existingSecret | default (printf "%s-tls" .Release.Name) }}
{{- end }}

{{- define "meshmq.pod" -}}
automountServiceAccountToken: false
enableServiceLinks: false
imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
nodeSelector: {{ toJson .Values.nodeSelector }}
tolerations: {{ toJson .Values.tolerations }}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "meshmq.container" -}}
image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
imagePullPolicy: {{ .Values.image.pullPolicy }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* The spec of a pod that runs one command as the admin. Pass a list of the root context and the command. */}}
{{- define "meshmq.commandPod" -}}
{{- $command := index . 1 }}
{{- with index . 0 -}}
{{ include "meshmq.pod" . }}
restartPolicy: Never
containers:
  - name: errand
    {{- include "meshmq.container" . | nindent 4 }}
    command: {{ toJson $command }}
    resources:
      requests: {cpu: 50m, memory: 64Mi}
      limits: {memory: 256Mi}
    env:
      - {name: MESHMQ_URL, value: "meshmq{{ if .Values.tls.clients }}s{{ end }}://{{ include "meshmq.host" . }}"}
      - {name: MESHMQ_ADMIN_PASSWORD_FILE, value: /etc/meshmq/admin-password}
      - {name: MESHMQ_TLS_CA, value: /etc/meshmq/ca.crt}
    volumeMounts: [{name: files, mountPath: /etc/meshmq, readOnly: true}]
volumes:
  - name: files
    projected:
      sources: # Each is optional, since a hook may run before the upgrade that creates it.
        - secret:
            name: {{ include "meshmq.secret" . }}
            items: [{key: admin-password, path: admin-password}]
            optional: true
        - secret:
            name: {{ include "meshmq.tlsSecret" . }}
            items: [{key: ca.crt, path: ca.crt}]
            optional: true
        - configMap: {name: {{ .Release.Name }}-definitions, optional: true}
{{- end }}
{{- end }}
