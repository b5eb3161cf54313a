{{- include "draftmesh.requireDefaults" . -}}
{{- with .Values.gateway.inferencePool }}
{{- if .enabled }}
{{- if not .endpointPickerRef.name }}
  {{- fail "set gateway.inferencePool.endpointPickerRef.name to the Service of your endpoint picker" }}
{{- end }}
{{- include "draftmesh.requireKey" (list $ "gateway.inferencePool") }}
{{- $mesh := include "draftmesh.mesh" $ | fromYaml }}
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata: {{- include "draftmesh.metadata" (list $ "gateway" .labels) | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "draftmesh.selector" (list $ "gateway") | nindent 6 }}
  targetPorts:
    - number: {{ $mesh.ports.gateway.http }}
  endpointPickerRef: {{- toYaml .endpointPickerRef | nindent 4 }}
{{- end }}
{{- end }}
