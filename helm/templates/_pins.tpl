{{/*
A branch on the Hub can move between two pods' starts. So a Job (pins.yaml) records its commit once
in a ConfigMap, and containers read that as a variable. `pins` is a dict, by variable, to which
these templates add what a command needs.
*/}}

{{/*
The pin that NAME[:GGUF_TYPE][@REVISION] needs, as JSON. Empty for a path, or if it gives a commit.
*/}}
{{- define "draftmesh.pin" -}}
{{- $parts := splitn "@" 2 . }}
{{- $revision := $parts._1 | default "main" }}
{{- $onHub := regexMatch `^\w[\w.-]*(/[\w.-]+)?(:[\w.-]+)?$` $parts._0 }}
{{- $isPath := regexMatch `^models/|^[^:]*(?i:\.gguf)$` $parts._0 }}
{{- if and $onHub (not $isPath) (not (regexMatch "^[0-9a-f]{40}$" $revision)) }}
  {{- $repository := (split ":" $parts._0)._0 }}
  {{- $id := print $repository "@" $revision | sha256sum | trunc 8 }}
  {{- $key := printf "%s.%s" (replace "/" "--" $repository) $id }}
  {{- dict "id" $id "key" $key "repository" $repository "revision" $revision | toJson }}
{{- end }}
{{- end }}

{{/* An argument that ends in a model's name, pinned. Takes (list pins start name). */}}
{{- define "draftmesh.pinnedArgument" -}}
{{- $pins := first . }}
{{- $start := index . 1 | replace "$" "$$" }}
{{- $name := last . }}
{{- with include "draftmesh.pin" $name | fromYaml }}
  {{- $variable := print "COMMIT_" .id }}
  {{- $_ := set $pins $variable . }}
  {{- printf "%s%s@$(%s)" $start (split "@" $name)._0 $variable | toJson }}
{{- else }}
  {{- print $start (replace "$" "$$" $name) | toJson }}
{{- end }}
{{- end }}

{{/* Takes (list $ pins). A container waits until the Job has written its keys. */}}
{{- define "draftmesh.pinVariables" -}}
{{- range $variable, $pin := last . }}
- name: {{ $variable }}
  valueFrom:
    configMapKeyRef: {name: {{ include "draftmesh.fullname" (first $) }}-pins, key: {{ quote $pin.key }}}
{{- end }}
{{- end }}
