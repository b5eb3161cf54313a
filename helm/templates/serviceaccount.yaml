{{- include "draftmesh.requireDefaults" . -}}
{{- if .Values.serviceAccount.create }}
{{- $metadata := include "draftmesh.metadata" (list . "pods") | fromYaml }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- set $metadata "name" (include "draftmesh.serviceAccount" .) | toYaml | nindent 2 }}
  {{- with .Values.serviceAccount.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
