{{- include "draftmesh.requireDefaults" . -}}
{{- if .Values.networkPolicy.enabled }}
{{- include "draftmesh.setRoots" . }}
{{- range $ := .roots }}
{{- $mesh := include "draftmesh.mesh" . | fromYaml }}
{{- range $name, $workload := $mesh.workloads }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "draftmesh.metadata" (list $ $name) | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "draftmesh.selector" (list $ $name) | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        {{- range $workload.services }}
        - port: {{ (get $mesh.ports .).admin }}
        {{- end }}
      {{- with $.Values.networkPolicy.scrapers }}
      from: {{- toYaml . | nindent 8 }}
      {{- end }}
    {{- if eq $name "gateway" }}
    - ports:
        - port: {{ $mesh.ports.gateway.grpc }}
        - port: {{ $mesh.ports.gateway.http }}
      {{- with $.Values.networkPolicy.clients }}
      from:
        {{- toYaml . | nindent 8 }}
        - podSelector:
            matchLabels: {{- include "draftmesh.selector" (list $ "test") | nindent 14 }}
      {{- end }}
    {{- else }}
    - ports:
        {{- range without $workload.services "kvcache" }}
        - port: {{ (get $mesh.ports .).grpc }}
        {{- end }}
      from:
        - podSelector:
            matchLabels: {{- include "draftmesh.selector" (list $ "gateway") | nindent 14 }}
    {{- end }}
    {{- if $workload.hosts }}
    {{- /* torch.distributed chooses its own ports. */}}
    - from:
        - podSelector:
            matchLabels: {{- include "draftmesh.selector" (list $ $name) | nindent 14 }}
    {{- end }}
    {{- if eq $name "prefill" }}
    - ports:
        - port: {{ $mesh.ports.kvcache.grpc }}
      from:
        - podSelector:
            matchLabels: {{- include "draftmesh.selector" (list $ "verifier") | nindent 14 }}
    {{- end }}
{{- end }}
{{- end }}
{{- end }}
