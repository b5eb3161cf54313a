valuesVersion: 1
model:
  name: HuggingFaceTB/SmolLM2-1.7B-Instruct
  revision: 31b70e2e869a7173562077fd711b654946d38674
verifier:
  poolSize: 2Gi
  resources:
    requests:
      cpu: 4
      memory: 6Gi
    limits:
      cpu: 4
      memory: 6Gi
drafter:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  poolSize: 256Mi
  resources:
    requests:
      cpu: 2
      memory: 1Gi
    limits:
      cpu: 2
      memory: 1Gi
