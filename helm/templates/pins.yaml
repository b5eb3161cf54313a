{{- include "draftmesh.requireDefaults" . -}}
{{- $needed := dict }}
{{- include "draftmesh.setRoots" . }}
{{- range $ := .roots }}
{{- $mesh := include "draftmesh.mesh" . | fromYaml }}
{{- range $name, $workload := $mesh.workloads }}
  {{- range $workload.services }}
    {{- $_ := include "draftmesh.command" (dict "root" $ "mesh" $mesh "workload" $name "service" . "pins" $needed) }}
  {{- end }}
{{- end }}
{{- end }}
{{- $pins := dict }}
{{- range $needed }}{{ $_ := set $pins .key (pick . "repository" "revision") }}{{ end }}

{{- if $pins }}
{{- $metadata := include "draftmesh.metadata" (list . "pins") | fromYaml }}
{{- /* The chart gives it no data, so an upgrade keeps what the Jobs have written. */}}
apiVersion: v1
kind: ConfigMap
metadata: {{- toYaml $metadata | nindent 2 }}
---
apiVersion: v1
kind: ServiceAccount
metadata: {{- toYaml $metadata | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- toYaml $metadata | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [{{ $metadata.name }}], verbs: [get, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- toYaml $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $metadata.name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $metadata.name }}, namespace: {{ quote $metadata.namespace }}}
---
{{- $pod := include "draftmesh.pinPod" (list . $metadata.name $pins) }}
{{- /* A Job cannot be changed, so each upgrade makes another. */}}
{{- $suffix := print .Release.Revision $pod | sha256sum | trunc 5 }}
apiVersion: batch/v1
kind: Job
metadata:
  {{- merge (dict "name" (printf "%s-pin-%s" (include "draftmesh.fullname" .) $suffix)) $metadata | toYaml | nindent 2 }}
spec:
  backoffLimit: 10000  # it waits for the Hub, as the pods would
  template: {{- $pod | nindent 4 }}
{{- end }}

{{- /* It reaches the Hub and the cache as a gateway does. Takes (list $ name pins). */}}
{{- define "draftmesh.pinPod" -}}
{{- $ := first . -}}
{{- $name := index . 1 -}}
{{- $values := $.Values -}}
{{- $gateway := $values.gateway -}}
{{- $account := dict "serviceAccountName" $name "automountServiceAccountToken" true -}}
metadata: {{- include "draftmesh.podMetadata" (list $ "pins") | nindent 2 }}
spec:
  {{- $spec := include "draftmesh.podBasics" (list $ $gateway) | fromYaml | merge $account }}
  {{- /* Gateways that wait for this pod may be on every node already. */}}
  {{- with $spec.affinity }}{{ $_ := unset . "podAntiAffinity" }}{{ end }}
  {{- toYaml $spec | nindent 2 }}
  restartPolicy: OnFailure
  containers:
    - name: pin
      {{- include "draftmesh.containerBasics" (list $ $gateway) | nindent 6 }}
      command:
        - python
        - -c
        - {{ include "draftmesh.literal" ($.Files.Get "files/pin.py") }}
        - /var/run/secrets/kubernetes.io/serviceaccount
        - /api/v1/namespaces/{{ $.Release.Namespace }}/configmaps/{{ $name }}
        - {{ include "draftmesh.literal" (toJson (last .)) }}
      {{- include "draftmesh.environment" (list $values $gateway (include "draftmesh.env" (list $values "pins"))) | nindent 6 }}
      resources:
        requests: {cpu: 100m, memory: 256Mi}
        limits: {cpu: 1, memory: 256Mi}
      volumeMounts:
        - {name: tmp, mountPath: /tmp}
        - {name: models, mountPath: /models}
        {{- with concat $values.extraVolumeMounts $gateway.extraVolumeMounts }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
  volumes: {{- include "draftmesh.volumes" (list $values $gateway) | nindent 4 }}
{{- end }}
