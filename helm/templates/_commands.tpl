{{/* Kubernetes would expand $(NAME) in an argument, and reads $$ as $. */}}
{{- define "draftmesh.literal" -}}
{{ replace "$" "$$" . | toJson }}
{{- end }}

{{/* One flag. The draft model, head or adapter that it names is pinned. Takes (list pins name text). */}}
{{- define "draftmesh.flag" -}}
{{- $name := index . 1 }}
{{- $text := last . }}
{{- if and (eq $name "lora-modules") (hasPrefix "{" $text) }}
  {{- with mustFromJson $text }}{{ $text = printf "%s=%s" .name .path }}{{ end }}
{{- end }}
{{- $beforeModel := dict "drafter" "^(model|sibling|mtp|eagle3|dflash|dspark|assistant):" "lora-modules" "^[^=]+=" }}
{{- with regexFind (get $beforeModel $name) $text }}
  {{- include "draftmesh.pinnedArgument" (list (first $) (printf "--%s=%s" $name .) (trimPrefix . $text)) }}
{{- else }}
  {{- include "draftmesh.literal" (printf "--%s=%s" $name $text) }}
{{- end }}
{{- end }}

{{/*
A map of flags as items of a YAML list. Numbers go through JSON, or a million is 1e+06.
Takes (list pins flags).
*/}}
{{- define "draftmesh.flags" -}}
{{- range $name, $given := last . }}
{{- range $value := ternary $given (list $given) (kindIs "slice" $given) }}
{{- if kindIs "bool" $value }}
- --{{ if not $value }}no-{{ end }}{{ $name }}
{{- else if not (kindIs "invalid" $value) }}
{{- $text := ternary $value (toJson $value) (kindIs "string" $value) }}
- {{ include "draftmesh.flag" (list (first $) $name $text) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{/* Fails on a flag that its service does not have. */}}
{{- define "draftmesh.checkFlags" -}}
{{- $known := .Files.Get "files/flags.yaml" | fromYaml -}}
{{- range $role := list "gateway" "verifier" "prefill" "drafter" "kvcache" }}
  {{- $service := eq $role "prefill" | ternary "verifier" $role }}
  {{- range $name, $value := (get $.Values $role).flags }}
    {{- if not (or (has $name (get $known $service)) (kindIs "invalid" $value)) }}
      {{- $remedy := printf "see `draftmesh %s --help`" $service }}
      {{- range $other, $its := $known }}
        {{- if has $name $its }}{{ $remedy = printf "put it in %s.flags" $other }}{{ end }}
      {{- end }}
      {{- fail (printf "%s.flags has %s, which is not a flag of the %s; %s" $role $name $service $remedy) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}

{{/* A service's command line, as a YAML list. Takes (dict "root" "mesh" "workload" "service" "pins"). */}}
{{- define "draftmesh.command" -}}
{{- $values := .root.Values -}}
{{- $ports := get .mesh.ports .service -}}
{{- $ipv6 := eq $values.ipFamily "IPv6" -}}
{{- $anywhere := ternary "[::]" "0.0.0.0" $ipv6 -}}
{{- $flags := deepCopy (get $values .service).flags -}}
- draftmesh
- {{ .service }}
- --admin-address={{ $anywhere }}:{{ $ports.admin }}
- --drain-timeout={{ int $values.drainSeconds }}
- --log-level={{ $values.logLevel }}
- --log-format={{ $values.logFormat }}
{{- if $values.meshTlsSecret }}
- --mesh-tls-dir=/etc/draftmesh/mesh-tls
{{- end }}

{{- if eq .service "gateway" }}
- {{ printf "--host=%s" (trimAll "[]" $anywhere) | quote }}
- --port={{ $ports.grpc }}
- --http-port={{ $ports.http }}
  {{- range $name, $address := empty $values.models | ternary (include "draftmesh.addresses" .root | fromYaml) dict }}
- --{{ $name }}={{ $address }}
  {{- end }}
  {{- if ($values.gateway.inferencePool).enabled }}
- --keyless-load-metrics
  {{- end }}
  {{- if $values.gateway.tlsSecret }}
- --ssl-certfile=/etc/draftmesh/front-tls/tls.crt
- --ssl-keyfile=/etc/draftmesh/front-tls/tls.key
  {{- end }}

{{- else if eq .service "kvcache" }}
- --shm-dir=/dev/shm
- --kv-transport=grpc
  {{- with $values.kvcache.disk }}
    {{- if .enabled }}
- --kv-disk-dir=/var/cache/draftmesh
- --kv-disk-bytes={{ .size }}
- --kv-host-bytes={{ .hostMemory }}
    {{- end }}
  {{- end }}
  {{- range $pool, $size := (get .mesh.workloads .workload).poolsMi }}
    {{- if not (or $size (get $.mesh.workloads $.workload).gpus) }}
      {{- fail (printf "a poolSize of auto is for GPUs: give the %s pods' pools a size, or set gpus" $.workload) }}
    {{- end }}
- --pool={{ $pool }}={{ if $size }}{{ int $size }}MiB{{ else }}auto{{ end }}
  {{- end }}
  {{- /* Other pods read a prefill node's blocks, and a group's leader manages its workers'. */}}
  {{- if or (eq .workload "prefill") (get .mesh.workloads .workload).follows }}
- --listen={{ $anywhere }}:{{ $ports.grpc }}
- --advertise-address={{ ternary "[$(POD_IP)]" "$(POD_IP)" $ipv6 }}:{{ $ports.grpc }}
  {{- else }}
- --listen=127.0.0.1:{{ $ports.grpc }}
  {{- end }}

{{- else }}
- --listen={{ $anywhere }}:{{ $ports.grpc }}
- --kvcache-address=127.0.0.1:{{ .mesh.ports.kvcache.grpc }}
  {{- if eq .service "drafter" }}
    {{- with $values.drafter }}
      {{- if not (or .ngram .model .flags.drafter) }}
        {{- fail "the drafter has nothing to draft with: set drafter.ngram or drafter.model, or drafter.enabled=false" }}
      {{- end }}
      {{- if .ngram }}
- --drafter=ngram
      {{- end }}
      {{- if .model }}
- {{ include "draftmesh.flag" (list $.pins "drafter" (print "model:" .model)) }}
      {{- end }}
    {{- end }}
  {{- else }}
    {{- if ($values.gateway.adminKeySecret).name }}
- --allow-changes
    {{- end }}
    {{- range $name, $path := $values.model.adapters }}
- {{ include "draftmesh.flag" (list $.pins "lora-modules" (printf "%s=%s" $name $path)) }}
    {{- end }}
    {{- if gt (int (get .mesh.workloads .workload).ranks) 1 }}
      {{- $_ := set $flags "tensor-parallel-size" (get .mesh.workloads .workload).ranks }}
    {{- end }}
    {{- with get .mesh.workloads .workload }}
      {{- if .hosts }}
- --nnodes={{ .hosts }}
- --node-rank={{ if .follows }}$(LWS_WORKER_INDEX){{ else }}0{{ end }}
- --master-addr={{ if .follows }}$(LWS_LEADER_ADDRESS){{ else }}$(POD_IP){{ end }}
      {{- end }}
    {{- end }}
    {{- range $name, $value := eq .workload "prefill" | ternary $values.prefill.flags dict }}
      {{- $_ := set $flags $name $value }}
    {{- end }}
    {{- /* With `auto` a verifier chooses for itself, and on a CPU may load a sibling or `self`. */}}
    {{- if or (not $flags.drafter) (has (toString $flags.drafter) (list "auto" "[auto]")) }}
      {{- if and .mesh.roles.drafter $values.drafter.model }}
        {{- /* A draft model takes the place of what `auto` would choose, as under `serve`. */}}
        {{- $_ := set $flags "drafter" (list "suffix" "recycle") }}
      {{- else if and (eq .workload "prefill") (not $values.prefill.gpus) }}
        {{- /* A prefill node would use neither, and with no budget loads neither. */}}
        {{- $_ := set $flags "draft-tokens" 0 }}
      {{- end }}
    {{- end }}
  {{- end }}
{{- end }}

{{- if and (eq .service "gateway") $values.models }}
  {{- $own := dict }}
  {{- range $name := list "served-model-name" "served-model-alias" "chat-template" }}
    {{- if and $values.model.name (hasKey $flags $name) }}
      {{- $_ := set $own $name (get $flags $name) }}
      {{- $_ = unset $flags $name }}
    {{- else if get $flags $name }}
      {{- fail (printf "gateway.flags has %s, which is for one model; put it in that entry of models" $name) }}
    {{- end }}
  {{- end }}
  {{- include "draftmesh.flags" (list .pins $flags) }}
  {{- if $values.model.name }}
- {{ include "draftmesh.modelArgument" (list .pins .root $own) }}
  {{- end }}
  {{- range .root.further }}
- {{ include "draftmesh.modelArgument" (list $.pins . .Values.gateway.flags) }}
  {{- end }}
{{- else if eq .service "kvcache" }}
  {{- include "draftmesh.flags" (list .pins $flags) }}
{{- else }}
  {{- with $values.model.hfOverrides }}{{ $_ := set $flags "hf-overrides" . }}{{ end }}
  {{- include "draftmesh.flags" (list .pins $flags) }}
  {{- with include "draftmesh.modelPin" $values.model | fromYaml }}
    {{- $_ := set $.pins "DRAFTMESH_REVISION" . }}
  {{- else }}
    {{- with $values.model.revision }}
- {{ include "draftmesh.literal" (print "--revision=" .) }}
    {{- end }}
  {{- end }}
- {{ include "draftmesh.literal" $values.model.name }}
{{- end }}
{{- end }}
