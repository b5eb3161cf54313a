{{/* What every pod's spec has. Takes (list $ role's values). */}}
{{- define "draftmesh.podBasics" -}}
{{- $ := first . -}}
{{- $podSpec := deepCopy (last .).podSpec -}}
{{- with include "draftmesh.serviceAccount" $ }}
  {{- $podSpec = merge $podSpec (dict "serviceAccountName" .) }}
{{- end -}}
automountServiceAccountToken: {{ $.Values.serviceAccount.automountToken }}
{{- /* A Service named draftmesh would set DRAFTMESH_PORT, which is a flag. */}}
enableServiceLinks: false
securityContext: {{- toYaml $.Values.podSecurityContext | nindent 2 }}
{{- with $.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- with $podSpec }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{/* Empty for the namespace's default. */}}
{{- define "draftmesh.serviceAccount" -}}
{{- with .Values.serviceAccount -}}
{{ .name | default (ternary (printf "%s-pods" (include "draftmesh.fullname" $)) "" .create) }}
{{- end }}
{{- end }}

{{/* Takes (list $ component). */}}
{{- define "draftmesh.podMetadata" -}}
{{- $values := (first .).Values -}}
labels:
  {{- $selector := include "draftmesh.selector" . | fromYaml }}
  {{- merge $selector $values.podLabels $values.commonLabels | toYaml | nindent 2 }}
{{- with $values.podAnnotations }}
annotations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* Those that every pod has. Takes (list values role's values). */}}
{{- define "draftmesh.volumes" -}}
- {name: tmp, emptyDir: {}}
- name: models
  {{- (first .).model.volume | default (dict "emptyDir" dict) | toYaml | nindent 2 }}
{{- with concat (first .).extraVolumes (last .).extraVolumes }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{/* A workload's pod template. Takes (dict "root" "mesh" "workload"). */}}
{{- define "draftmesh.pod" -}}
{{- $values := .root.Values -}}
{{- $settings := get $values .workload -}}
{{- $workload := get .mesh.workloads .workload -}}
{{- $disk := and $values.kvcache.disk.enabled (has "kvcache" $workload.services) -}}
metadata: {{- include "draftmesh.podMetadata" (list .root .workload) | nindent 2 }}
spec:
  {{- include "draftmesh.podBasics" (list .root $settings) | nindent 2 }}
  {{- /* A disk tier has 20 s for its last writes. */}}
  terminationGracePeriodSeconds: {{ add $values.drainSeconds 15 (ternary 20 0 $disk) }}
  {{- with concat $values.initContainers $settings.initContainers }}
  initContainers: {{- toYaml . | nindent 4 }}
  {{- end }}
  containers:
    {{- /* A GPU is given to one container, so all that use it go in that one. */}}
    {{- range $settings.gpus | empty | ternary (chunk 1 $workload.services) (list $workload.services) }}
    - {{ include "draftmesh.container" (set $ "services" .) | indent 6 | trim }}
    {{- end }}
    {{- with concat $values.sidecars $settings.sidecars }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
  volumes:
    {{- include "draftmesh.volumes" (list $values $settings) | nindent 4 }}
    {{- with $workload.poolsMi }}
    - name: pools
      {{- /* A little more than the pools, which must fit beside libraries' own files. NCCL's are large. */}}
      {{- $others := gt (int $workload.gpus) 1 | ternary (mul 512 $workload.gpus) 16 }}
      emptyDir: {medium: Memory, sizeLimit: {{ add (include "draftmesh.poolsMi" $workload) $others }}Mi}
    {{- end }}
    {{- if $disk }}
    - name: kv-disk
      {{- $values.kvcache.disk.volume | default (dict "emptyDir" dict) | toYaml | nindent 6 }}
    {{- end }}
    {{- with $values.meshTlsSecret }}
    - name: mesh-tls
      secret: {secretName: {{ quote . }}, defaultMode: 0440}
    {{- end }}
    {{- with $settings.tlsSecret }}
    - name: front-tls
      secret: {secretName: {{ quote . }}, defaultMode: 0440}
    {{- end }}
{{- end }}
