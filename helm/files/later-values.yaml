# The defaults in values.yaml that the first release lacked. `helm upgrade --reuse-values` puts the
# installed chart's defaults in the place of values.yaml, so the templates fill these in.
fullnameOverride: ""
commonLabels: {}
model: {adapters: {}}
image: {digest: ""}
prefill: &role
  autoscaling: {behavior: {}, keda: {triggers: []}}
  image: {}
  env: []
  envFrom: []
  extraVolumes: []
  extraVolumeMounts: []
  initContainers: []
  sidecars: []
drafter: *role
verifier:
  <<: *role
  hosts: 1
gateway:
  <<: *role
  allowAnonymous: false
  service: {grpcAppProtocol: "", httpAppProtocol: ""}
  ingress: {enabled: false, className: "", annotations: {}, hosts: [], paths: [/], tls: []}
  httpRoute: {enabled: false, parentRefs: [], hostnames: [], annotations: {}, paths: [/], timeout: 0s}
  grpcRoute: {enabled: false, parentRefs: [], hostnames: [], annotations: {}}
kvcache:
  disk: {enabled: false, size: 16Gi, volume: {}, hostMemory: 4Gi}
envFrom: []
extraVolumeMounts: []
extraVolumes: []
initContainers: []
sidecars: []
serviceAccount: {create: false, name: "", annotations: {}, automountToken: false}
