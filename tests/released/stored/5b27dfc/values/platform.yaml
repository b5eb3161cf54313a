# The chart on a shared platform. It needs an ingress controller, the Gateway API, KEDA, a
# Prometheus that scrapes the mesh, and the ConfigMap and Secrets named below.
valuesVersion: 1

commonLabels: {team: inference}

serviceAccount:
  create: true
  annotations: {eks.amazonaws.com/role-arn: "arn:aws:iam::123456789012:role/read-models"}

# Each pod copies the file from a bucket before it starts.
model:
  name: /models/chat.Q4_K_M.gguf
initContainers:
  - name: fetch-model
    image: amazon/aws-cli
    args: [s3, cp, "s3://example-models/chat.Q4_K_M.gguf", /models/]
    volumeMounts: [{name: models, mountPath: /models}]
    securityContext: &restricted
      allowPrivilegeEscalation: false
      capabilities: {drop: [ALL]}

envFrom:
  - configMapRef: {name: tracing}

gateway:
  flags:
    served-model-name: chat
    chat-template: /etc/chat/template.jinja
  extraVolumes:
    - {name: chat, configMap: {name: chat-template}}
  extraVolumeMounts:
    - {name: chat, mountPath: /etc/chat, readOnly: true}
  sidecars:
    - {name: collector, image: otel/opentelemetry-collector, securityContext: *restricted}
  apiKeySecret: {name: draftmesh-api-key}
  autoscaling:
    enabled: true
    behavior:
      scaleDown: {stabilizationWindowSeconds: 600}
  ingress:
    enabled: true
    className: nginx
    hosts: [llm.example.com]
    paths: [/v1]
    tls: [{hosts: [llm.example.com], secretName: llm-tls}]
    annotations:
      nginx.ingress.kubernetes.io/proxy-buffering: "off"
      nginx.ingress.kubernetes.io/proxy-read-timeout: "600"
  httpRoute:
    enabled: true
    parentRefs: &internal [{name: internal, namespace: gateways}]
    hostnames: [llm.internal.example.com]
  grpcRoute:
    enabled: true
    parentRefs: *internal
    hostnames: [llm-grpc.internal.example.com]

verifier:
  autoscaling:
    enabled: true
    maxReplicas: 8
    behavior:
      scaleDown: {stabilizationWindowSeconds: 900}
    keda:
      triggers:
        - type: prometheus
          metadata:
            serverAddress: http://prometheus-operated.monitoring:9090
            query: sum(draftmesh_sequences{service="verifier", state="waiting"})
            threshold: "4"
