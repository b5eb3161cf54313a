{{/* Every template starts with this; files/later-values.yaml says why. */}}
{{- define "draftmesh.completeValues" -}}
{{- include "draftmesh.fill" (list .Values (.Files.Get "files/later-values.yaml" | fromYaml)) -}}
{{- end }}

{{/* Takes (list values defaults). Unlike `merge`, it keeps a value that was set to be empty. */}}
{{- define "draftmesh.fill" -}}
{{- $values := first . -}}
{{- range $key, $default := last . -}}
  {{- if not (hasKey $values $key) -}}
    {{- $_ := set $values $key $default -}}
  {{- else if and (kindIs "map" $default) (kindIs "map" (get $values $key)) -}}
    {{- include "draftmesh.fill" (list (get $values $key) $default) -}}
  {{- end -}}
{{- end -}}
{{- end }}
