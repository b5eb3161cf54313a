{{/*
The shape of the mesh, as YAML for the other templates. A workload is a Deployment, whose pods run
`services` and hold `poolsMi`, or with several `hosts` a LeaderWorkerSet. `roles` are what the
gateway looks up, each with its workload.
*/}}
{{- define "draftmesh.mesh" -}}
{{- $drafter := .Values.drafter -}}
{{- $drafts := $drafter.enabled -}}
{{- if eq (toString $drafts) "auto" -}}
  {{- $named := or (eq (toString $drafter.ngram) "true") $drafter.model $drafter.flags -}}
  {{- $placed := or $drafter.withVerifier (gt (int $drafter.replicas) 1) $drafter.autoscaling.enabled -}}
  {{- $drafts = or $named $placed -}}
{{- end -}}
{{- $joins := and $drafts $drafter.withVerifier -}}
{{- $flags := .Values.verifier.flags -}}
{{- $hosts := int .Values.verifier.hosts -}}
{{- $ranks := int (get $flags "tensor-parallel-size" | default (mul $hosts (max 1 .Values.verifier.gpus))) -}}
{{- if mod $ranks $hosts -}}
  {{- fail "tensor-parallel-size counts the ranks of all hosts: make it a multiple of verifier.hosts" -}}
{{- end -}}
{{- $parallel := and (gt $ranks 1) (has (toString (get $flags "data-parallel-attention")) (list "true" "1")) -}}
{{- range $name := list "tensor-parallel-size" "data-parallel-attention" -}}
  {{- if hasKey $.Values.prefill.flags $name -}}
    {{- fail (printf "a hand-off needs one layout on both sides: set %s in verifier.flags alone" $name) -}}
  {{- end -}}
{{- end -}}
{{- $apart := and $drafts (not $drafter.withVerifier) -}}
ports:
  gateway: {grpc: 50051, http: 8000, admin: 9091}
  verifier: {grpc: 50052, admin: 9092}
  drafter: {grpc: 50053, admin: 9093}
  kvcache: {grpc: 50054, admin: 9094}
{{- $hasModel := or .Values.model.name (not .Values.models) }}
workloads:
  {{- if not .id }}
  gateway:
    services: [gateway]
  {{- end }}
  {{- if $hasModel }}
  verifier:
    services: [verifier, kvcache{{ if $joins }}, drafter{{ end }}]
    {{- include "draftmesh.verifier" (list .Values.verifier $ranks $parallel $hosts) | nindent 4 }}
      {{- if and $joins $drafter.model }}
      draft: {{ include "draftmesh.mebibytes" $drafter.poolSize }}
      {{- end }}
  {{- if .Values.prefill.enabled }}
  prefill:
    services: [verifier, kvcache]
    {{- include "draftmesh.verifier" (list .Values.prefill $ranks $parallel $hosts) | nindent 4 }}
  {{- end }}
  {{- if and $apart $drafter.model }}
  drafter:
    services: [drafter, kvcache]
    gpus: {{ int $drafter.gpus }}
    poolsMi:
      draft: {{ include "draftmesh.mebibytes" $drafter.poolSize }}
  {{- else if $apart }}
  drafter:
    services: [drafter]
    gpus: {{ int $drafter.gpus }}
  {{- end }}
roles:
  verifier: {workload: verifier, service: verifier}
  {{- if .Values.prefill.enabled }}
  prefill: {workload: prefill, service: verifier}
  {{- end }}
  {{- if $drafts }}
  drafter: {workload: {{ ternary "verifier" "drafter" $joins }}, service: drafter}
  {{- end }}
  {{- end }}
{{- end }}

{{/* Takes (list values ranks dataParallel hosts). With GPUs, each rank gets one. */}}
{{- define "draftmesh.verifier" -}}
{{- $values := first . -}}
{{- $local := div (index . 1) (last .) | int -}}
ranks: {{ index . 1 }}
{{- if gt (last .) 1 }}
hosts: {{ last . }}
{{- end }}
gpus: {{ if $values.gpus }}{{ max $values.gpus $local }}{{ else }}0{{ end }}
poolsMi:
  {{- range $rank := until (index . 2 | ternary $local 1) }}
  target{{ $rank | default "" }}: {{ include "draftmesh.mebibytes" $values.poolSize }}
  {{- end }}
{{- end }}

{{/*
What runs a workload's pods. Takes (list $ mesh workload). A LeaderWorkerSet makes a Service of its
own name, so that must not be the role's.
*/}}
{{- define "draftmesh.controller" -}}
{{- $name := printf "%s-%s" (include "draftmesh.fullname" (first .)) (include "draftmesh.component" (list (first .) (last .))) -}}
{{- if (get (index . 1).workloads (last .)).hosts -}}
{apiVersion: leaderworkerset.x-k8s.io/v1, kind: LeaderWorkerSet, name: {{ $name }}-group}
{{- else -}}
{apiVersion: apps/v1, kind: Deployment, name: {{ $name }}}
{{- end }}
{{- end }}

{{/* Of a workload's pools together. */}}
{{- define "draftmesh.poolsMi" -}}
{{- $sum := 0 }}
{{- range .poolsMi }}{{ $sum = add $sum . }}{{ end }}
{{- $sum }}
{{- end }}

{{/* 0 for auto. */}}
{{- define "draftmesh.mebibytes" -}}
{{ mul (regexFind "^[0-9]+" . | default 0) (ternary 1024 1 (hasSuffix "Gi" .)) }}
{{- end }}

{{/* Takes (list $ component). Without a component, it selects the whole release. */}}
{{- define "draftmesh.selector" -}}
app.kubernetes.io/name: draftmesh
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
{{- range rest . }}
app.kubernetes.io/component: {{ include "draftmesh.component" (list (first $) .) }}
{{- end }}
{{- end }}

{{/* What every object's name starts with. */}}
{{- define "draftmesh.fullname" -}}
{{ .Values.fullnameOverride | default .Release.Name }}
{{- end }}

{{/* Takes (list $ component), and optionally more labels. */}}
{{- define "draftmesh.metadata" -}}
{{- $ := first . -}}
{{- $labels := include "draftmesh.selector" (slice . 0 2) | fromYaml -}}
{{- $standard := dict "app.kubernetes.io/version" $.Chart.AppVersion "app.kubernetes.io/managed-by" $.Release.Service -}}
{{- range append (append (slice . 2 | compact) $.Values.commonLabels) $standard }}
  {{- $labels = merge $labels . }}
{{- end -}}
name: {{ include "draftmesh.fullname" $ }}-{{ include "draftmesh.component" (slice . 0 2) }}
namespace: {{ $.Release.Namespace | quote }}
labels: {{- toYaml $labels | nindent 2 }}
{{- end }}
