apiVersion: batch/v1
kind: Job
metadata:
  name: {{ .Release.Name }}-check
  annotations:
    helm.sh/hook: pre-upgrade,pre-rollback
    helm.sh/hook-weight: "-1" # Runs before the shrink hook, so that a refusal changes nothing.
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 0
  template:
    metadata:
      labels: {{- include "meshmq.selector" . | nindent 8 }}
    spec:
      {{- $check := list "python" "-c" (.Files.Get "files/rollout.py") "check" "60" }}
      {{- include "meshmq.commandPod" (list . (concat $check (include "meshmq.peers" . | splitList ","))) | nindent 6 }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ .Release.Name }}-shrink
  annotations:
    helm.sh/hook: pre-upgrade,pre-rollback
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 0
  template:
    metadata:
      labels: {{- include "meshmq.selector" . | nindent 8 }}
    spec:
      {{- $command := list "python" "-c" (.Files.Get "files/shrink.py") .Release.Name (include "meshmq.domain" .) (toString .Values.replicas) }}
      {{- include "meshmq.commandPod" (list . $command) | nindent 6 }}
---
apiVersion: v1
kind: Pod
metadata:
  name: {{ .Release.Name }}-test
  labels: {{- include "meshmq.selector" . | nindent 4 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  {{- include "meshmq.commandPod" (list . (list "meshmq" "drill" "--seconds" "1" "--url" "$(MESHMQ_URL)")) | nindent 2 }}
{{- with .Values.definitions }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $.Release.Name }}-definitions
  labels: {{- include "meshmq.selector" $ | nindent 4 }}
data:
  definitions.json: {{ toJson . | quote }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $.Release.Name }}-apply
  annotations:
    helm.sh/hook: post-install,post-upgrade,post-rollback
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 2
  activeDeadlineSeconds: 900
  template:
    metadata:
      labels: {{- include "meshmq.selector" $ | nindent 8 }}
    spec:
      {{- $script := "until meshmq queue list >/dev/null; do sleep 2; done; meshmq apply /etc/meshmq/definitions.json" }}
      {{- include "meshmq.commandPod" (list $ (list "sh" "-c" $script)) | nindent 6 }}
{{- end }}
