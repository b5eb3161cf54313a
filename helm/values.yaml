# The layout of these values. A chart that reads another layout refuses them.
valuesVersion: 1
# Do not set this. It shows whether `helm upgrade --reuse-values` has kept an older chart's defaults.
defaultsVersion: 2

# What objects' names start with (default: the release's name).
fullnameOverride: ""
commonLabels: {}  # on every object and pod

model:
  # Required: a Hugging Face name, NAME:Q4_K_M for a repository of GGUF files, or a folder or a
  # .gguf file on a volume.
  name: ""
  # A commit, a tag or a branch (default: main). The last two are resolved once, for all pods and
  # for the life of the release. A draft model, a head or an adapter takes its own as NAME@REVISION.
  revision: ""
  # Keys in place of those in its config.json, for every service: --hf-overrides.
  hfOverrides: {}
  # LoRA adapters, as {NAME: PATH}, where PATH is a Hugging Face name or a folder on a volume.
  adapters: {}
  # HF_TOKEN, for gated and private models.
  tokenSecret: {name: "", key: token}
  # Mounted at /models and used as the Hugging Face cache: any volume source, such as
  # {persistentVolumeClaim: {claimName: models}}. Without one, each pod downloads for itself.
  volume: {}

# Further models behind the same gateway, each with workers of its own. An entry has an `id` for its
# objects' names, `name`, `revision`, `hfOverrides` and `adapters` as above, its own
# `gateway.flags`, and what it changes in `verifier`, `prefill`, `drafter` and `kvcache`. With
# these, `model.name` may be empty.
models: []

# No image is published: build one from the Dockerfile.
image:
  repository: draftmesh
  tag: ""  # default: the chart's appVersion
  digest: ""  # sha256:...
  pullPolicy: IfNotPresent
  pullSecrets: []  # names

gateway:
  replicas: 1
  # Flags of the service's command, without their dashes. A list repeats a flag.
  flags: {}
  resources:
    requests: {cpu: 500m, memory: 512Mi}
  # Scales between `replicas` and `maxReplicas`, by the metrics of a HorizontalPodAutoscaler.
  autoscaling: &autoscaling
    enabled: false
    maxReplicas: 4
    metrics:
      - type: Resource
        resource: {name: cpu, target: {type: Utilization, averageUtilization: 75}}
    behavior: {}
    # With triggers, a KEDA ScaledObject scales by them, and `metrics` is not used. It also takes
    # pollingInterval, cooldownPeriod and fallback.
    keda: {triggers: []}
  # nodeSelector, tolerations, affinity, topologySpreadConstraints, priorityClassName,
  # runtimeClassName, schedulerName and serviceAccountName.
  podSpec: {}
  # Over the common `image`: repository, tag, digest and pullPolicy.
  image: {}
  # These come after the common lists of the same names.
  env: []
  envFrom: []
  extraVolumes: []
  extraVolumeMounts: []
  initContainers: []
  sidecars: []
  service:
    type: ClusterIP
    grpcPort: 50051
    httpPort: 8000
    annotations: {}
    grpcAppProtocol: ""  # default: kubernetes.io/h2c, or https with tlsSecret
    httpAppProtocol: ""  # default: http, or https with tlsSecret
  # For the HTTP frontend. `tls` is as in an Ingress's spec.
  ingress: {enabled: false, className: "", annotations: {}, hosts: [], paths: [/], tls: []}
  # These two need the Gateway API. A timeout of 0s is none, as a streamed answer needs.
  httpRoute: {enabled: false, parentRefs: [], hostnames: [], annotations: {}, paths: [/], timeout: 0s}
  grpcRoute: {enabled: false, parentRefs: [], hostnames: [], annotations: {}}
  # For the Gateway API inference extension, whose endpoint picker you install yourself. The
  # HTTPRoute then leads to this pool.
  inferencePool:
    enabled: false
    labels: {}
    endpointPickerRef: {name: "", port: {number: 9002}, failureMode: FailOpen}
  # One API key, or several with commas between them.
  apiKeySecret: {name: "", key: api-key}
  # Turns on the routes that pause, and that load weights or adapters, for this key.
  adminKeySecret: {name: "", key: admin-key}
  # Without a key, the chart refuses an Ingress, a route, or a Service that is no ClusterIP. This
  # allows them: anyone who reaches one may then use the model and read the metrics.
  allowAnonymous: false
  # A Secret with tls.crt and tls.key, for both frontends.
  tlsSecret: ""

verifier:
  # Pods a verifier, and so a prefill node. Above 1, they run as a LeaderWorkerSet, and `gpus`,
  # `poolSize` and `resources` are each pod's.
  hosts: 1
  replicas: 1
  # With GPUs it is on them, and `auto` takes what the weights leave.
  poolSize: 2Gi
  # Above 0, all services of the pod share one container, and `resources` must cover them all.
  # Each GPU is a tensor-parallel rank; `flags.tensor-parallel-size` gets a GPU for each rank.
  gpus: 0
  flags: {}
  resources:
    requests: {cpu: 2, memory: 4Gi}
  autoscaling: *autoscaling
  podSpec: {}
  image: {}
  env: []
  envFrom: []
  extraVolumes: []
  extraVolumeMounts: []
  initContainers: []
  sidecars: []

# Verifiers that only compute prompts. They start from `verifier.flags`.
prefill:
  enabled: false
  replicas: 1
  poolSize: 2Gi
  gpus: 0
  flags: {}
  resources:
    requests: {cpu: 2, memory: 4Gi}
  autoscaling: *autoscaling
  podSpec: {}
  image: {}
  env: []
  envFrom: []
  extraVolumes: []
  extraVolumeMounts: []
  initContainers: []
  sidecars: []

# The drafter service, for n-grams, a draft model or a `grpc:` drafter. Verifiers draft without it, by
# `--drafter auto`, as `draftmesh serve` does with no flags.
drafter:
  # `auto` runs it if you set `ngram: true`, `model`, `flags`, `withVerifier`, several `replicas` or
  # `autoscaling`.
  enabled: auto
  ngram: auto  # on, if the service runs
  # A draft model, which gets a pool of `poolSize`.
  model: ""
  # Runs a drafter in each verifier's pod, so on its GPU, and not in pods of its own.
  withVerifier: false
  replicas: 1
  poolSize: 512Mi
  gpus: 0
  flags: {}
  resources:
    requests: {cpu: 500m, memory: 1Gi}
  autoscaling: *autoscaling
  podSpec: {}
  image: {}
  env: []
  envFrom: []
  extraVolumes: []
  extraVolumeMounts: []
  initContainers: []
  sidecars: []

kvcache:
  flags: {}
  # A disk tier for each pod that has a pool.
  disk:
    enabled: false
    size: 16Gi
    # Any volume source. The default lasts as long as its pod; a claim or a hostPath outlasts it.
    volume: {}
    # With `gpus`, the host memory in front of it. The pod's `resources` must cover that.
    hostMemory: 4Gi
  # Its container requests, and is limited to, its pools and this much more.
  extraMemory: 512Mi
  resources:
    requests: {cpu: 100m}

# A Secret with tls.crt, tls.key and ca.crt, for mutual TLS between the services. The certificate
# needs the DNS name `draftmesh`.
meshTlsSecret: ""

networkPolicy:
  enabled: true
  # NetworkPolicy peers that may reach the frontends, and the metrics. Empty means anyone.
  clients: []
  scrapers: []

disruptionBudget:
  enabled: true
  maxUnavailable: 1  # of each workload

monitoring:
  # These two need the Prometheus Operator.
  podMonitor: {enabled: false, interval: 15s, labels: {}}
  alerts: {enabled: false, labels: {}}
  # A ConfigMap for Grafana's dashboard sidecar. One release's shows them all.
  dashboard: {enabled: false, labels: {grafana_dashboard: "1"}}

# How `helm test` checks the certificate in `gateway.tlsSecret`.
test:
  target: ""  # a HOST:PORT that it is valid for (default: the gateway's Service)
  privateCa: true  # trust the Secret's ca.crt; with false, the public authorities

startupSeconds: 1800  # to download and load a model
drainSeconds: 120  # for running answers, once a pod is told to stop
logLevel: info
logFormat: json
ipFamily: IPv4  # of the pods' first address
gpuResourceName: nvidia.com/gpu

# For every container of the mesh, such as the OTEL_* variables.
env: []
envFrom: []
extraVolumeMounts: []
# For every pod of the mesh. Containers may also mount the chart's volumes `models` and `tmp`.
extraVolumes: []
initContainers: []
sidecars: []
serviceAccount:
  create: false
  name: ""  # default: FULLNAME-pods if it is created, else the namespace's default
  annotations: {}
  automountToken: false  # the mesh itself never calls the API server
# Further objects of the release, each a mapping or a string. They are templates.
extraObjects: []
podLabels: {}
podAnnotations: {}
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
