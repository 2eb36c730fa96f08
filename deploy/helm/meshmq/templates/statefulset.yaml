{{- $scheme := ternary "HTTPS" "HTTP" .Values.tls.clients }}
{{- $holdSeconds := 600 }}
{{- /* `--reuse-values` leaves this value out, if the release's last chart had none. */}}
{{- $standby := .Values.standby | default dict }}
# These are kept out of the pod template, so that scaling and a change of role restart no node.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-peers
  labels: {{- include "meshmq.selector" . | nindent 4 }}
data:
  MESHMQ_PEER: {{ include "meshmq.peers" . | quote }}
  {{- if $standby.enabled }}
  MESHMQ_STANDBY: "true"
  {{- end }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "meshmq.selector" . | nindent 4 }}
spec:
  replicas: {{ .Values.replicas }}
  serviceName: {{ .Release.Name }}-nodes
  podManagementPolicy: Parallel # No node is ready until the others are there.
  minReadySeconds: 5
  selector:
    matchLabels: {{- include "meshmq.nodeSelector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "meshmq.nodeSelector" . | nindent 8 }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      {{- include "meshmq.pod" . | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $holdSeconds 45 }}
      topologySpreadConstraints:
        {{- range list "topology.kubernetes.io/zone" "kubernetes.io/hostname" }}
        - topologyKey: {{ . }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "meshmq.nodeSelector" $ | nindent 14 }}
        {{- end }}
      containers:
        - name: meshmq
          {{- include "meshmq.container" . | nindent 10 }}
          command: [sh, -c, {{ .Files.Get "files/start.sh" | toJson }}]
          # Kubernetes would stop this pod even if another has failed since the rollout began, so
          # this hook waits for the others.
          lifecycle:
            preStop:
              exec:
                command: {{ list "python" "-c" (.Files.Get "files/rollout.py") "hold" (toString $holdSeconds) "/etc/meshmq/peers/MESHMQ_PEER" | toJson }}
          resources: {{ toJson .Values.resources }}
          envFrom: [{configMapRef: {name: {{ .Release.Name }}-peers}}]
          env:
            - {name: POD_UID, valueFrom: {fieldRef: {fieldPath: metadata.uid}}}
            - {name: MESHMQ_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: MESHMQ_SITE, value: {{ .Values.site | default .Release.Name | quote }}}
            - {name: MESHMQ_ADVERTISE, value: "$(MESHMQ_NAME).{{ include "meshmq.domain" . }}"}
            {{- with $standby.peers }}
            # The other region advertises names that only its own cluster resolves.
            - {name: MESHMQ_PEER, value: "$(MESHMQ_PEER),{{ join "," . }}"}
            {{- end }}
            - {name: MESHMQ_DATA, value: /var/lib/meshmq/data}
            - {name: MESHMQ_SECRET_FILE, value: /etc/meshmq/site/secret}
            - {name: MESHMQ_OLD_SECRET_FILE, value: /etc/meshmq/site/old-secret}
            - {name: MESHMQ_ADMIN_PASSWORD_FILE, value: /etc/meshmq/site/admin-password}
            - {name: MESHMQ_OLD_ADMIN_PASSWORD_FILE, value: /etc/meshmq/site/old-admin-password}
            {{- if or .Values.serviceMonitor.enabled (not .Values.existingSecret) }}
            - {name: MESHMQ_METRICS_TOKEN_FILE, value: /etc/meshmq/site/metrics-token}
            {{- end }}
            - {name: MESHMQ_TLS_CA, value: /etc/meshmq/tls/ca.crt}
            {{- $use := ternary "TLS" "TLS_PEER" .Values.tls.clients }}
            - {name: MESHMQ_{{ $use }}_CERT, value: /etc/meshmq/tls/tls.crt}
            - {name: MESHMQ_{{ $use }}_KEY, value: /etc/meshmq/tls/tls.key}
            {{- if .Values.links.existingSecret }}
            - {name: MESHMQ_LINK_SECRET_FILE, value: /etc/meshmq/links/link-secret}
            - {name: MESHMQ_OLD_LINK_SECRET_FILE, value: /etc/meshmq/links/old-link-secret}
            {{- end }}
            {{- with .Values.links.to }}
            {{- $all := list }}
            {{- range . }}{{ $all = concat $all . }}{{ end }}
            - {name: MESHMQ_LINK, value: {{ join "," $all | quote }}}
            {{- end }}
            {{- if and (dig "limits" "memory" "" (.Values.resources | default dict)) (not (hasKey (.Values.env | default dict) "MESHMQ_MEMORY_BUDGET")) }}
            - {name: MEMORY_LIMIT_MB, valueFrom: {resourceFieldRef: {resource: limits.memory, divisor: 1M}}}
            {{- end }}
            {{- range $name, $value := .Values.env }}
            - {name: {{ quote $name }}, value: {{ kindIs "float64" $value | ternary (int64 $value) $value | quote }}}
            {{- end }}
          ports:
            - {name: native, containerPort: 5550}
            - {name: peer, containerPort: 5551}
            - {name: http, containerPort: 8080}
            - {name: mqtt, containerPort: 1883}
            - {name: amqp, containerPort: 5672}
          # A node verifies every record as it starts, which can be slow. Only the readiness probe
          # depends on a quorum.
          startupProbe:
            httpGet: {path: /healthz, port: http, scheme: {{ $scheme }}}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 1800
          livenessProbe:
            httpGet: {path: /healthz, port: http, scheme: {{ $scheme }}}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http, scheme: {{ $scheme }}}
            periodSeconds: 2
            timeoutSeconds: 2
          volumeMounts:
            - {name: data, mountPath: /var/lib/meshmq}
            - {name: peers, mountPath: /etc/meshmq/peers, readOnly: true}
            - {name: site, mountPath: /etc/meshmq/site, readOnly: true}
            - {name: tls, mountPath: /etc/meshmq/tls, readOnly: true}
            {{- if .Values.links.existingSecret }}
            - {name: links, mountPath: /etc/meshmq/links, readOnly: true}
            {{- end }}
      volumes:
        # This file is updated when the site is scaled, whereas the variable is not.
        - {name: peers, configMap: {name: {{ .Release.Name }}-peers}}
        - {name: site, secret: {secretName: {{ include "meshmq.secret" . }}, defaultMode: 288}}
        - {name: tls, secret: {secretName: {{ include "meshmq.tlsSecret" . }}, defaultMode: 288}}
        {{- with .Values.links.existingSecret }}
        - {name: links, secret: {secretName: {{ . }}, defaultMode: 288}}
        {{- end }}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: {{ .Values.storage.size }}}}
        {{- with .Values.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "meshmq.selector" . | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "meshmq.nodeSelector" . | nindent 6 }}
