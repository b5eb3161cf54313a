{{/* Takes (list $ role's values). A role's tag or repository drops the common digest. */}}
{{- define "draftmesh.containerBasics" -}}
{{- $ := first . -}}
{{- $own := (last .).image -}}
{{- $common := or $own.repository $own.tag | empty | ternary $.Values.image (omit $.Values.image "digest") -}}
{{- $image := merge (deepCopy $own) $common -}}
{{- $name := printf "%s:%s" $image.repository ($image.tag | default $.Chart.AppVersion) -}}
image: {{ list $name $image.digest | compact | join "@" | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* Takes (list variable secret). */}}
{{- define "draftmesh.secretVariable" -}}
{{- if (last .).name -}}
- name: {{ first . }}
  valueFrom:
    secretKeyRef: {{ toJson (last .) }}
{{- end }}
{{- end }}

{{/* The chart's own variables. Takes (list values service). */}}
{{- define "draftmesh.env" -}}
{{- $values := first . -}}
- name: POD_IP
  valueFrom:
    fieldRef: {fieldPath: status.podIP}
{{- if ne (last .) "kvcache" }}
- {name: HF_HOME, value: /models}
{{ include "draftmesh.secretVariable" (list "HF_TOKEN" $values.model.tokenSecret) }}
{{- end }}
{{- if eq (last .) "gateway" }}
{{ include "draftmesh.secretVariable" (list "DRAFTMESH_API_KEY" $values.gateway.apiKeySecret) }}
{{ include "draftmesh.secretVariable" (list "DRAFTMESH_ADMIN_KEY" ($values.gateway.adminKeySecret | default dict)) }}
{{- end }}
{{- end }}

{{/* A container's env and envFrom. Takes (list values role's values the chart's own variables). */}}
{{- define "draftmesh.environment" -}}
{{- $values := first . -}}
{{- $settings := index . 1 -}}
{{- $env := concat (fromYamlArray (last .)) $values.env $settings.env }}
{{- /* Of two variables with one name the later stays, since an apply refuses both. */}}
{{- $last := dict }}
{{- range $index, $each := $env }}{{ $_ := set $last $each.name $index }}{{ end -}}
env:
  {{- range $index, $each := $env }}
  {{- if eq $index (get $last $each.name) }}
  - {{ toJson $each }}
  {{- end }}
  {{- end }}
{{- with concat $values.envFrom $settings.envFrom }}
envFrom: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/*
A container for some of a pod's services, named and probed by the first.
Takes (dict "root" "mesh" "workload" "services").
*/}}
{{- define "draftmesh.container" -}}
{{- $values := .root.Values -}}
{{- $main := first .services -}}
{{- $workload := get .mesh.workloads .workload -}}
{{- $settings := get $values .workload -}}
{{- $_ := set . "pins" dict -}}
name: {{ $main }}
{{ include "draftmesh.containerBasics" (list .root $settings) }}
{{- if rest .services }}
command:
  - bash
  - -c
  - {{ include "draftmesh.literal" (.root.Files.Get "files/together.sh") }}
  - together
args:
  {{- range .services }}
  {{- include "draftmesh.command" (set $ "service" .) | nindent 2 }}
  - ";"
  {{- end }}
{{- else }}
command: {{- include "draftmesh.command" (set . "service" $main) | nindent 2 }}
{{- end }}
{{- $own := include "draftmesh.env" (list $values $main) }}
{{- if ne $main "gateway" }}
  {{- /* Never auto, with which a pod whose GPU driver is broken would serve from its CPU. */}}
  {{- $own = printf "%s\n- {name: DRAFTMESH_DEVICE, value: %s}" $own (empty $workload.gpus | ternary "cpu" "cuda") }}
{{- end }}
{{- $own = print $own (include "draftmesh.pinVariables" (list .root .pins)) }}
{{ include "draftmesh.environment" (list $values $settings $own) }}
ports:
  {{- range $service := .services }}
  {{- range $use, $port := get $.mesh.ports $service }}
  - {name: {{ $service }}-{{ $use }}, containerPort: {{ $port }}}
  {{- end }}
  {{- end }}
startupProbe:
  httpGet: {path: /live, port: {{ $main }}-admin}
  periodSeconds: 2
  timeoutSeconds: 2
  failureThreshold: {{ div $values.startupSeconds 2 }}
readinessProbe:
  httpGet: {path: /health, port: {{ $main }}-admin}
  periodSeconds: 5
  timeoutSeconds: 5
livenessProbe:
  httpGet: {path: /live, port: {{ $main }}-admin}
  periodSeconds: 10
  timeoutSeconds: 10
{{- if eq $main "gateway" }}
{{- /* Requests still come for a moment after the pod has left its Service. */}}
lifecycle:
  preStop:
    exec: {command: [sleep, "5"]}
{{- end }}
{{- $resources := deepCopy (get $values (ternary "prefill" $main (and (eq .workload "prefill") (eq $main "verifier")))).resources }}
{{- if eq $main "kvcache" }}
  {{- /* Shared memory counts against the container that reserves its pages. */}}
  {{- $memory := printf "%dMi" (add (include "draftmesh.poolsMi" $workload) (include "draftmesh.mebibytes" $values.kvcache.extraMemory)) }}
  {{- $resources = merge $resources (dict "requests" (dict "memory" $memory) "limits" (dict "memory" $memory)) }}
{{- end }}
{{- with $workload.gpus }}
  {{- $resources = merge $resources (dict "limits" (dict $values.gpuResourceName .)) }}
{{- end }}
resources: {{- toYaml $resources | nindent 2 }}
volumeMounts:
  - {name: tmp, mountPath: /tmp}
  {{- if ne $main "kvcache" }}
  - {name: models, mountPath: /models}
  {{- end }}
  {{- if $workload.poolsMi }}
  - {name: pools, mountPath: /dev/shm}
  {{- end }}
  {{- if and $values.kvcache.disk.enabled (has "kvcache" .services) }}
  - {name: kv-disk, mountPath: /var/cache/draftmesh}
  {{- end }}
  {{- if $values.meshTlsSecret }}
  - {name: mesh-tls, mountPath: /etc/draftmesh/mesh-tls, readOnly: true}
  {{- end }}
  {{- if and (eq $main "gateway") $values.gateway.tlsSecret }}
  - {name: front-tls, mountPath: /etc/draftmesh/front-tls, readOnly: true}
  {{- end }}
  {{- with concat $values.extraVolumeMounts $settings.extraVolumeMounts }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}
