{{/* Every template starts with this, since any may be the first to miss a value. */}}
{{- define "draftmesh.requireDefaults" -}}
{{- if ne (int .Values.defaultsVersion) 2 }}
  {{- fail "--reuse-values has kept the defaults of an older chart; run `helm upgrade --reset-then-reuse-values` instead" }}
{{- end }}
{{- end }}
