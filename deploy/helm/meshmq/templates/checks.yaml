{{- /* Checks of values that the schema cannot make, or cannot explain. This file renders nothing. */}}
{{- if not (regexMatch "^[a-z][-a-z0-9]{0,39}$" .Release.Name) }}
  {{- fail "The release's name goes into host names. Use up to 40 of a-z, 0-9 and -, and start with a letter." }}
{{- end }}

{{- $standby := .Values.standby | default dict }}
{{- $dialled := dict "standby.peers" $standby.peers }}
{{- range $site, $addresses := .Values.links.to }}
  {{- $_ := set $dialled (printf "links.to.%s" $site) $addresses }}
{{- end }}
{{- range $value, $addresses := $dialled }}
  {{- range $addresses }}
    {{- $port := regexFind ":[0-9]+$" . | trimPrefix ":" | default "5551" | atoi }}
    {{- $isShaped := regexMatch "^([A-Za-z0-9]([-A-Za-z0-9.]*[A-Za-z0-9])?|\\[[0-9A-Fa-f:.]+\\])(:[0-9]{1,5})?$" . }}
    {{- if or (not $isShaped) (lt $port 1) (gt $port 65535) }}
      {{- fail (printf "%s has %q. Write each node as HOST or HOST:PORT." $value .) }}
    {{- end }}
  {{- end }}
{{- end }}

{{- if $standby.enabled }}
  {{- if not $standby.peers }}
    {{- fail "A standby joins a running site. List that site's nodes in standby.peers." }}
  {{- end }}
  {{- if gt (int .Values.replicas) 3 }}
    {{- fail "A standby has 1 or 3 nodes. Lower replicas." }}
  {{- end }}
{{- end }}

{{- if $standby.peers }}
  {{- if not .Values.site }}
    {{- fail "Both regions' releases must name the same site. Set site." }}
  {{- end }}
  {{- if not .Values.existingSecret }}
    {{- fail "Both regions need the site's secret and password. Set existingSecret to a copy of the other region's Secret." }}
  {{- end }}
  {{- if not .Values.tls.existingSecret }}
    {{- fail "Both regions must trust each other's certificates. Set tls.existingSecret to a Secret with tls.crt, tls.key and ca.crt." }}
  {{- end }}
{{- end }}

{{- if or .Values.links.to .Values.links.service.enabled }}
  {{- if not .Values.links.existingSecret }}
    {{- fail "Linked sites must share a secret. Set links.existingSecret to a Secret with the key link-secret." }}
  {{- end }}
  {{- if not .Values.tls.existingSecret }}
    {{- fail "Linked sites must trust each other's certificates. Set tls.existingSecret to a Secret with tls.crt, tls.key and ca.crt." }}
  {{- end }}
{{- end }}

{{- if and .Values.links.service.enabled .Values.networkPolicy.enabled (not .Values.networkPolicy.linksFrom) }}
  {{- fail "The NetworkPolicy would shut out every other site. List them in networkPolicy.linksFrom." }}
{{- end }}

{{- /* Check Secrets only if there is a cluster. Under `helm template`, every lookup is empty. */}}
{{- if or (lookup "v1" "ServiceAccount" .Release.Namespace "default") (lookup "v1" "Namespace" "" "default") }}
  {{- range list
    (list .Values.existingSecret "secret" "admin-password")
    (list (ternary .Values.existingSecret "" .Values.serviceMonitor.enabled) "metrics-token")
    (list .Values.links.existingSecret "link-secret")
    (list .Values.tls.existingSecret "tls.crt" "tls.key" "ca.crt") }}
    {{- if $name := first . }}
      {{- $found := lookup "v1" "Secret" $.Release.Namespace $name }}
      {{- range rest . }}
        {{- if not (dig "data" . "" $found) }}
          {{- fail (printf "Namespace %s has no Secret %q with the key %s. Create it first." $.Release.Namespace $name .) }}
        {{- end }}
      {{- end }}
    {{- end }}
  {{- end }}
{{- end }}
