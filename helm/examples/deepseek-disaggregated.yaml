# Prefill and decoding on GPUs of their own, with an API key, TLS and monitoring. It needs the
# Prometheus Operator, a ReadWriteMany claim named models, and the three Secrets named below.
valuesVersion: 1

model:
  name: deepseek-ai/DeepSeek-V2-Lite-Chat
  volume:
    persistentVolumeClaim: {claimName: models}

image:
  tag: 0.2.0-cuda

gateway:
  replicas: 2
  autoscaling: {enabled: true, maxReplicas: 6}
  apiKeySecret: {name: draftmesh-api-key}
  tlsSecret: draftmesh-front-tls

meshTlsSecret: draftmesh-mesh-tls

verifier:
  replicas: 2
  gpus: 2
  poolSize: auto
  flags:
    data-parallel-attention: true
    max-model-len: 32768
    max-num-seqs: 128
  resources: &resources
    requests: {cpu: 8, memory: 80Gi}
    limits: {cpu: 8, memory: 80Gi}
  podSpec: &podSpec
    tolerations:
      - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

prefill:
  enabled: true
  gpus: 2
  poolSize: auto
  flags:
    max-num-batched-tokens: 8192
  resources: *resources
  podSpec: *podSpec

drafter:
  ngram: true
  replicas: 2

networkPolicy:
  scrapers:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}

monitoring:
  podMonitor: {enabled: true}
  alerts: {enabled: true}
  dashboard: {enabled: true}
