{{- include "draftmesh.requireDefaults" . -}}
{{- $gateway := .Values.gateway }}
{{- $privateCa := and $gateway.tlsSecret .Values.test.privateCa }}
apiVersion: v1
kind: Pod
metadata:
  {{- include "draftmesh.metadata" (list . "test") | nindent 2 }}
  annotations:
    helm.sh/hook: test
spec:
  {{- include "draftmesh.podBasics" (list . $gateway) | nindent 2 }}
  restartPolicy: Never
  containers:
    - name: generate
      {{- include "draftmesh.containerBasics" (list . $gateway) | nindent 6 }}
      command:
        - draftmesh
        - generate
        - --target={{ .Values.test.target | default (printf "%s-gateway:%v" (include "draftmesh.fullname" .) $gateway.service.grpcPort) }}
        {{- if $privateCa }}
        - --ssl-ca-certs=/etc/draftmesh/front-tls/ca.crt
        {{- else if $gateway.tlsSecret }}
        - --tls
        {{- end }}
        - --max-tokens=16
        - --temperature=0
        - Say hello.
      {{- with include "draftmesh.apiKey" . }}
      env: [{{ . }}]
      {{- end }}
      resources:
        requests: {cpu: 100m, memory: 256Mi}
        limits: {cpu: 1, memory: 256Mi}
  {{- if $privateCa }}
      volumeMounts:
        - {name: front-tls, mountPath: /etc/draftmesh/front-tls, readOnly: true}
  volumes:
    - name: front-tls
      secret:
        secretName: {{ quote $gateway.tlsSecret }}
        items: [{key: ca.crt, path: ca.crt}]
  {{- end }}
