{{/*
Sets `.roots`: a stand-in for `$` for each model, so that a template written for one serves all.
The first has the top-level values, and so the gateway. Each further one has an entry of `models`
over those values, and its `id`.
*/}}
{{- define "draftmesh.setRoots" -}}
{{- $shared := pick . "Release" "Chart" "Files" }}
{{- $further := list }}
{{- $ids := list }}
{{- range .Values.models }}
  {{- if has .id $ids }}{{ fail (printf "two entries of models have the id %s" .id) }}{{ end }}
  {{- $ids = append $ids .id }}
  {{- $values := deepCopy (omit $.Values "models") }}
  {{- $model := merge (pick . "name" "revision" "hfOverrides" "adapters") (pick $values.model "tokenSecret" "volume") }}
  {{- $_ := mergeOverwrite $values (deepCopy (pick . "verifier" "prefill" "drafter" "kvcache")) }}
  {{- $_ = set $values "model" $model }}
  {{- $_ = set $values.gateway "flags" (dig "gateway" "flags" dict .) }}
  {{- $root := dict "Values" $values "id" .id }}
  {{- range $key, $value := $shared }}{{ $_ := set $root $key $value }}{{ end }}
  {{- $further = append $further $root }}
{{- end }}
{{- $_ := set $shared "Values" .Values }}
{{- $_ = set $shared "further" $further }}
{{- $_ = set . "roots" (prepend $further $shared) }}
{{- end }}

{{/* In names and labels. A further model's workers start with its id. Takes (list $ name). */}}
{{- define "draftmesh.component" -}}
{{- $name := last . }}
{{- if and (first .).id (has $name (list "verifier" "prefill" "drafter")) }}
  {{- $name = printf "%s-%s" (first .).id $name }}
  {{- if gt (len (printf "%s-%s" (include "draftmesh.fullname" (first .)) $name)) 63 }}
    {{- fail (printf "the names of the objects of %s would be too long; shorten its id, or set fullnameOverride" (first .).id) }}
  {{- end }}
{{- end }}
{{- $name }}
{{- end }}

{{/* Where the gateway finds a model's workers, by flag. Takes that model's `$`. */}}
{{- define "draftmesh.addresses" -}}
{{- $mesh := include "draftmesh.mesh" . | fromYaml }}
{{- range $role, $at := $mesh.roles }}
{{ $role }}-address: dns:{{ include "draftmesh.fullname" $ }}-{{ include "draftmesh.component" (list $ $role) }}:{{ (get $mesh.ports $at.service).grpc }}
{{- end }}
{{- end }}

{{/* The pin of a model, as JSON. Empty if it needs none. Takes its values. */}}
{{- define "draftmesh.modelPin" -}}
{{- $name := required "set model.name to a Hugging Face name, or a path under /models" .name }}
{{- if regexMatch "^[^/].*@" $name }}
  {{- fail "model.name ends in a revision; give that as model.revision" }}
{{- end }}
{{- include "draftmesh.pin" (list $name .revision | compact | join "@") }}
{{- end }}

{{/* One of several models as the gateway's argument, a JSON object. Takes (list pins $ flags). */}}
{{- define "draftmesh.modelArgument" -}}
{{- $model := (index . 1).Values.model }}
{{- $own := merge (dict "model" $model.name) (include "draftmesh.addresses" (index . 1) | fromYaml) (last .) }}
{{- with $model.hfOverrides }}{{ $_ := set $own "hf-overrides" . }}{{ end }}
{{- $end := "}" }}
{{- with include "draftmesh.modelPin" $model | fromYaml }}
  {{- $_ := set (first $) (print "COMMIT_" .id) . }}
  {{- $end = printf `,"revision":"$(COMMIT_%s)"}` .id }}
{{- else }}
  {{- with $model.revision }}{{ $_ := set $own "revision" . }}{{ end }}
{{- end }}
{{- print (toRawJson $own | trimSuffix "}" | replace "$" "$$") $end | toJson }}
{{- end }}
