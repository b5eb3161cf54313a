{{/* What every pod's spec has. */}}
{{- define "draftmesh.podBasics" -}}
automountServiceAccountToken: false
{{- /* A Service named draftmesh would set DRAFTMESH_PORT, which is a flag. */}}
enableServiceLinks: false
securityContext: {{- toYaml .Values.podSecurityContext | nindent 2 }}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "draftmesh.containerBasics" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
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

{{/*
A container for some of a pod's services, named and probed by the first.
Takes (dict "root" "mesh" "workload" "services").
*/}}
{{- define "draftmesh.container" -}}
{{- $values := .root.Values -}}
{{- $main := first .services -}}
{{- $workload := get .mesh.workloads .workload -}}
name: {{ $main }}
{{ include "draftmesh.containerBasics" .root }}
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
env:
  - name: POD_IP
    valueFrom:
      fieldRef: {fieldPath: status.podIP}
  {{- if ne $main "kvcache" }}
  - {name: HF_HOME, value: /models}
  {{- include "draftmesh.secretVariable" (list "HF_TOKEN" $values.model.tokenSecret) | nindent 2 }}
  {{- end }}
  {{- if eq $main "gateway" }}
  {{- include "draftmesh.secretVariable" (list "DRAFTMESH_API_KEY" $values.gateway.apiKeySecret) | nindent 2 }}
  {{- end }}
  {{- with $values.env }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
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
  {{- if $values.meshTlsSecret }}
  - {name: mesh-tls, mountPath: /etc/draftmesh/mesh-tls, readOnly: true}
  {{- end }}
  {{- if and (eq $main "gateway") $values.gateway.tlsSecret }}
  - {name: front-tls, mountPath: /etc/draftmesh/front-tls, readOnly: true}
  {{- end }}
{{- end }}
