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
  template:
    metadata:
      labels:
        {{- include "draftmesh.selector" (list $ $name) | nindent 8 }}
        {{- with $.Values.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- with $.Values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "draftmesh.podBasics" $ | nindent 6 }}
      {{- with $settings.podSpec }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
      terminationGracePeriodSeconds: {{ add $.Values.drainSeconds 15 }}
      containers:
        {{- /* A GPU is given to one container, so all that use it go in that one. */}}
        {{- range $settings.gpus | empty | ternary (chunk 1 $workload.services) (list $workload.services) }}
        - {{ include "draftmesh.container" (dict "root" $ "mesh" $mesh "workload" $name "services" .) | indent 10 | trim }}
        {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        - name: models
          {{- $.Values.model.volume | default (dict "emptyDir" dict) | toYaml | nindent 10 }}
        {{- with $workload.poolsMi }}
        - name: pools
          {{- /* A little more than the pools, which must fit beside libraries' own files. NCCL's are large. */}}
          {{- $others := gt (int $workload.gpus) 1 | ternary (mul 512 $workload.gpus) 16 }}
          emptyDir: {medium: Memory, sizeLimit: {{ add (include "draftmesh.poolsMi" $workload) $others }}Mi}
        {{- end }}
        {{- with $.Values.meshTlsSecret }}
        - name: mesh-tls
          secret: {secretName: {{ quote . }}, defaultMode: 0440}
        {{- end }}
        {{- with $settings.tlsSecret }}
        - name: front-tls
          secret: {secretName: {{ quote . }}, defaultMode: 0440}
        {{- end }}

{{- if $settings.autoscaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{- include "draftmesh.metadata" (list $ $name) | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $.Release.Name }}-{{ $name }}}
  minReplicas: {{ $settings.replicas }}
  maxReplicas: {{ $settings.autoscaling.maxReplicas }}
  metrics: {{- toYaml $settings.autoscaling.metrics | nindent 4 }}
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
