{{- include "draftmesh.requireDefaults" . -}}
{{- with .Values.gateway.service }}
{{- if ne (.type | default "ClusterIP") "ClusterIP" }}
  {{- include "draftmesh.requireKey" (list $ (print "gateway.service.type=" .type)) }}
{{- end }}
apiVersion: v1
kind: Service
metadata:
  {{- include "draftmesh.metadata" (list $ "gateway") | nindent 2 }}
  {{- with .annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .type }}
  selector: {{- include "draftmesh.selector" (list $ "gateway") | nindent 4 }}
  ports:
    {{- $plain := empty $.Values.gateway.tlsSecret }}
    - name: grpc
      port: {{ .grpcPort }}
      targetPort: gateway-grpc
      appProtocol: {{ .grpcAppProtocol | default (ternary "kubernetes.io/h2c" "https" $plain) | quote }}
    - name: http
      port: {{ .httpPort }}
      targetPort: gateway-http
      appProtocol: {{ .httpAppProtocol | default (ternary "http" "https" $plain) | quote }}
{{- end }}

{{- /* Headless: the gateway looks up all ready replicas, and chooses among them itself. */}}
{{- include "draftmesh.setRoots" . }}
{{- range $ := .roots }}
{{- $mesh := include "draftmesh.mesh" . | fromYaml }}
{{- range $role, $at := $mesh.roles }}
---
apiVersion: v1
kind: Service
metadata: {{- include "draftmesh.metadata" (list $ $role) | nindent 2 }}
spec:
  clusterIP: None
  selector: {{- include "draftmesh.selector" (list $ $at.workload) | nindent 4 }}
    {{- if (get $mesh.workloads $at.workload).hosts }}
    leaderworkerset.sigs.k8s.io/worker-index: "0"
    {{- end }}
  ports:
    - name: grpc
      port: {{ (get $mesh.ports $at.service).grpc }}
      targetPort: {{ $at.service }}-grpc
      {{- /* So that a service mesh leaves that choice, and the long-lived streams, alone. */}}
      appProtocol: tcp
{{- end }}
{{- end }}
