# Verifier, drafter and KV-cache service in the one container that has the GPU.
valuesVersion: 1

model:
  name: Qwen/Qwen3-8B

image:
  tag: 0.2.0-cuda

verifier:
  gpus: 1
  poolSize: auto
  # For all three services.
  resources:
    requests: {cpu: 8, memory: 24Gi}
    limits: {cpu: 8, memory: 24Gi}
  podSpec:
    tolerations:
      - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

drafter:
  model: Qwen/Qwen3-0.6B
  withVerifier: true
  poolSize: auto
