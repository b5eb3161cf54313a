{{- include "draftmesh.requireDefaults" . -}}
{{- $service := printf "%s-gateway" (include "draftmesh.fullname" .) }}
{{- $gateway := .Values.gateway }}

{{- with $gateway.ingress }}
{{- if .enabled }}
{{- include "draftmesh.requireKey" (list $ "gateway.ingress") }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "draftmesh.metadata" (list $ "gateway") | nindent 2 }}
  {{- with .annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with .tls }}
  tls: {{- toYaml . | nindent 4 }}
  {{- end }}
  rules:
    {{- range $host := .hosts | default (list "") }}
    - http:
        paths:
          {{- range $gateway.ingress.paths }}
          - path: {{ quote . }}
            pathType: Prefix
            backend:
              service: {name: {{ $service }}, port: {name: http}}
          {{- end }}
      {{- with $host }}
      host: {{ quote . }}
      {{- end }}
    {{- end }}
{{- end }}
{{- end }}

{{- range $kind, $key := dict "HTTPRoute" "httpRoute" "GRPCRoute" "grpcRoute" }}
{{- with get $gateway $key }}
{{- if .enabled }}
{{- if not .parentRefs }}
  {{- fail (printf "set gateway.%s.parentRefs to the Gateway that is to serve it" $key) }}
{{- end }}
{{- include "draftmesh.requireKey" (list $ (print "gateway." $key)) }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: {{ $kind }}
metadata:
  {{- include "draftmesh.metadata" (list $ "gateway") | nindent 2 }}
  {{- with .annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  parentRefs: {{- toYaml .parentRefs | nindent 4 }}
  {{- with .hostnames }}
  hostnames: {{- toYaml . | nindent 4 }}
  {{- end }}
  rules:
    - backendRefs:
        - name: {{ $service }}
          {{- if and (eq $kind "HTTPRoute") ($gateway.inferencePool).enabled }}
          group: inference.networking.k8s.io
          kind: InferencePool
          {{- else }}
          port: {{ eq $kind "HTTPRoute" | ternary $gateway.service.httpPort $gateway.service.grpcPort }}
          {{- end }}
      {{- with .paths }}
      matches:
        {{- range . }}
        - path: {type: PathPrefix, value: {{ quote . }}}
        {{- end }}
      {{- end }}
      {{- with .timeout }}
      timeouts: {request: {{ quote . }}}
      {{- end }}
{{- end }}
{{- end }}
{{- end }}
