{{- include "draftmesh.requireDefaults" . -}}
{{- $job := printf "%s/%s" .Release.Namespace .Release.Name }}

{{- with .Values.monitoring.podMonitor }}
{{- if .enabled }}
{{- $interval := .interval }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{- include "draftmesh.metadata" (list $ "metrics" .labels) | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "draftmesh.selector" (list $) | nindent 6 }}
  podMetricsEndpoints:
    {{- /* Each port's `service` label; $1 is the pod's workload. */}}
    {{- range $port, $service := dict "gateway" "gateway" "drafter" "drafter" "verifier" "$1" "kvcache" "${1}-kvcache" }}
    - port: {{ $port }}-admin
      interval: {{ $interval }}
      relabelings:
        - action: replace
          targetLabel: job
          replacement: {{ quote $job }}
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component]
          targetLabel: service
          replacement: {{ quote $service }}
    {{- end }}
{{- end }}
{{- end }}

{{- with .Values.monitoring.alerts }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "draftmesh.metadata" (list $ "alerts" .labels) | nindent 2 }}
spec: {{- $.Files.Get "files/alerts.yaml" | replace `job="draftmesh"` (printf "job=%q" $job) | nindent 2 }}
{{- end }}
{{- end }}

{{- with .Values.monitoring.dashboard }}
{{- if .enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "draftmesh.metadata" (list $ "dashboard" .labels) | nindent 2 }}
data:
  draftmesh.json: | {{- $.Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
{{- end }}
