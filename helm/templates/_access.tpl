{{/* The variable that holds the gateway's API key, as JSON. Empty if it may have none. */}}
{{- define "draftmesh.apiKey" -}}
{{- $own := include "draftmesh.env" (list .Values "gateway") | fromYamlArray }}
{{- $key := dict }}
{{- range concat $own .Values.env .Values.gateway.env }}
  {{- if eq .name "DRAFTMESH_API_KEY" }}{{ $key = . }}{{ end }}
{{- end }}
{{- $given := or $key.value $key.valueFrom }}
{{- range $key.valueFrom }}
  {{- if .optional }}{{ $given = false }}{{ end }}
{{- end }}
{{- if $given }}{{ toJson $key }}{{ end }}
{{- end }}

{{/* Guards whatever leads to the gateway from outside the cluster. Takes (list $ its value's name). */}}
{{- define "draftmesh.requireKey" -}}
{{- $values := (first .).Values }}
{{- if not (or $values.gateway.allowAnonymous (include "draftmesh.apiKey" (first .))) }}
  {{- $unseen := or $values.envFrom $values.gateway.envFrom | empty | ternary "" " (the chart cannot see one in envFrom)" }}
  {{- fail (printf "%s would open the gateway and its metrics to anyone, since it has no API key%s; set gateway.apiKeySecret.name to a Secret with one, or set gateway.allowAnonymous=true" (last .) $unseen) }}
{{- end }}
{{- end }}
