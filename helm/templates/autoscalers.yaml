{{- include "draftmesh.requireDefaults" . -}}
{{- include "draftmesh.setRoots" . }}
{{- range $ := .roots }}
{{- $mesh := include "draftmesh.mesh" . | fromYaml }}
{{- range $name, $workload := $mesh.workloads }}
{{- $settings := get $.Values $name }}
{{- $target := include "draftmesh.controller" (list $ $mesh $name) | fromYaml }}
{{- with $settings.autoscaling }}
{{- if and .enabled .keda.triggers }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {{- include "draftmesh.metadata" (list $ $name) | nindent 2 }}
spec:
  scaleTargetRef: {{ toJson $target }}
  minReplicaCount: {{ $settings.replicas }}
  maxReplicaCount: {{ .maxReplicas }}
  {{- with .behavior }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior: {{- toYaml . | nindent 8 }}
  {{- end }}
  {{- toYaml .keda | nindent 2 }}
{{- else if .enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{- include "draftmesh.metadata" (list $ $name) | nindent 2 }}
spec:
  scaleTargetRef: {{ toJson $target }}
  minReplicas: {{ $settings.replicas }}
  maxReplicas: {{ .maxReplicas }}
  metrics: {{- toYaml .metrics | nindent 4 }}
  {{- with .behavior }}
  behavior: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
