{{- include "draftmesh.requireDefaults" . -}}
{{- include "draftmesh.setRoots" . }}
{{- range $ := .roots }}
{{- include "draftmesh.checkFlags" . }}
{{- $mesh := include "draftmesh.mesh" . | fromYaml }}
{{- range $name, $workload := $mesh.workloads }}
{{- $settings := get $.Values $name }}
---
{{- if $workload.hosts }}
{{- $controller := include "draftmesh.controller" (list $ $mesh $name) | fromYaml }}
{{- /* The other pods of a group run no drafter. */}}
{{- $forWorkers := deepCopy $mesh }}
{{- $worker := dict "follows" true "services" (without $workload.services "drafter") "poolsMi" (omit $workload.poolsMi "draft") }}
{{- range $key, $value := $worker }}{{ $_ := set (get $forWorkers.workloads $name) $key $value }}{{ end }}
apiVersion: {{ $controller.apiVersion }}
kind: {{ $controller.kind }}
metadata:
  {{- set (include "draftmesh.metadata" (list $ $name) | fromYaml) "name" $controller.name | toYaml | nindent 2 }}
spec:
  {{- if not $settings.autoscaling.enabled }}
  replicas: {{ $settings.replicas }}
  {{- end }}
  {{- /* The leader is not ready until its workers have joined. */}}
  startupPolicy: LeaderCreated
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration:
      maxSurge: {{ empty $settings.gpus | ternary 1 0 }}
      maxUnavailable: {{ empty $settings.gpus | ternary 0 1 }}
  leaderWorkerTemplate:
    size: {{ $workload.hosts }}
    restartPolicy: RecreateGroupOnPodRestart
    leaderTemplate: {{- include "draftmesh.pod" (dict "root" $ "mesh" $mesh "workload" $name) | nindent 6 }}
    workerTemplate: {{- include "draftmesh.pod" (dict "root" $ "mesh" $forWorkers "workload" $name) | nindent 6 }}
{{- else }}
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
{{- end }}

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
{{- end }}
