valuesVersion: 1
model:
  name: deepseek-ai/DeepSeek-V2-Lite-Chat
  volume:
    persistentVolumeClaim:
      claimName: models
image:
  tag: 0.1.0-cuda
gateway:
  replicas: 2
  autoscaling:
    enabled: true
    maxReplicas: 6
  apiKeySecret:
    name: draftmesh-api-key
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
  resources: &id001
    requests:
      cpu: 8
      memory: 80Gi
    limits:
      cpu: 8
      memory: 80Gi
  podSpec: &id002
    tolerations:
    - key: nvidia.com/gpu
      operator: Exists
      effect: NoSchedule
prefill:
  enabled: true
  gpus: 2
  poolSize: auto
  flags:
    max-num-batched-tokens: 8192
  resources: *id001
  podSpec: *id002
drafter:
  replicas: 2
networkPolicy:
  scrapers:
  - namespaceSelector:
      matchLabels:
        kubernetes.io/metadata.name: monitoring
monitoring:
  podMonitor:
    enabled: true
  alerts:
    enabled: true
  dashboard:
    enabled: true
