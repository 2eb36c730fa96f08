apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "meshmq.selector" . | nindent 4 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "meshmq.nodeSelector" . | nindent 4 }}
  ports:
    - {name: native, port: 5550}
    - {name: http, port: 8080}
    - {name: mqtt, port: 1883}
    - {name: amqp, port: 5672}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-nodes
  labels: {{- include "meshmq.nodeSelector" . | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true # Nodes must find each other to become ready.
  selector: {{- include "meshmq.nodeSelector" . | nindent 4 }}
  ports:
    - {name: peer, port: 5551}
    - {name: http, port: 8080}
{{- if .Values.links.service.enabled }}
{{- range until (int .Values.replicas) }}
---
# Each node has a Service, since both connections of a link must reach the same node.
apiVersion: v1
kind: Service
metadata:
  name: {{ $.Release.Name }}-link-{{ . }}
  labels: {{- include "meshmq.selector" $ | nindent 4 }}
  annotations: {{ toJson $.Values.links.service.annotations }}
spec:
  type: {{ $.Values.links.service.type }}
  publishNotReadyAddresses: true # Direct messages need no quorum.
  selector: {statefulset.kubernetes.io/pod-name: {{ $.Release.Name }}-{{ . }}}
  ports: [{name: peer, port: 5551}]
{{- end }}
{{- end }}
