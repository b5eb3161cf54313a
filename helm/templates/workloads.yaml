{{- include "draftmesh.checkFlags" . }}
{{- $mesh := include "draftmesh.mesh" . | fromYaml }}
{{- range $name, $workload := $mesh.workloads }}
{{- $settings := get $.Values $name }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "draftmesh.metadata" (list $ $name) | nindent 2 }}
spec:
  {{- if not $settings.autoscaling.enabled }}
  replicas: {{ $settings.replicas }}
  {{- end }}
  progressDeadlineSeconds: {{ add $.Values.startupSeconds $.Values.drainSeconds 600 }}
  strategy:
    type: RollingUpdate
    {{- if $settings.gpus }}
    {{- /* A new pod could wait for ever for the GPU that the old one holds. */}}
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
    {{- else }}
    rollingUpdate: {maxSurge: 25%, maxUnavailable: 0}
    {{- end }}
  selector:
    matchLabels: {{- include "draftmesh.selector" (list $ $name) | nindent 6 }}
  template: {{- include "draftmesh.pod" (dict "root" $ "mesh" $mesh "workload" $name) | nindent 4 }}

{{- if $.Values.disruptionBudget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "draftmesh.metadata" (list $ $name) | nindent 2 }}
spec:
  maxUnavailable: {{ $.Values.disruptionBudget.maxUnavailable }}
  selector:
    matchLabels: {{- include "draftmesh.selector" (list $ $name) | nindent 6 }}
{{- end }}
{{- end }}
