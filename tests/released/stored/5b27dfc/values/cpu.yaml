# A small model on CPUs, with a draft model. It needs 7 cores and 11 GiB.
valuesVersion: 1

model:
  name: HuggingFaceTB/SmolLM2-1.7B-Instruct
  revision: 31b70e2e869a7173562077fd711b654946d38674

# A worker runs as many threads as its CPU limit.
verifier:
  poolSize: 2Gi
  resources:
    requests: {cpu: 4, memory: 6Gi}
    limits: {cpu: 4, memory: 6Gi}

drafter:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  poolSize: 256Mi
  flags: {draft-ahead: true}  # it has cores of its own
  resources:
    requests: {cpu: 2, memory: 1Gi}
    limits: {cpu: 2, memory: 1Gi}
