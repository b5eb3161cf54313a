# The chart puts its release's job in place of this one.
groups:
  - name: draftmesh
    rules:
      - alert: DraftmeshNoGateway
        expr: absent(draftmesh_open_requests{job="draftmesh"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No gateway of {{ $labels.job }} reports metrics.
      - alert: DraftmeshNoVerifier
        expr: max by (job, model) (draftmesh_ready_replicas{job="draftmesh", role="verifier"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No verifier of {{ $labels.job }} is ready for {{ $labels.model }}, so its requests fail.
      - alert: DraftmeshRoleMissing
        expr: max by (job, model, role) (draftmesh_ready_replicas{job="draftmesh", role!="verifier"}) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: No {{ $labels.role }} replica of {{ $labels.job }} is ready, so answers are slower.
      - alert: DraftmeshReplicasExcluded
        expr: max by (job, model, role) (draftmesh_excluded_replicas{job="draftmesh"}) > 0
        for: 45m
        labels: {severity: warning}
        annotations:
          summary: Some {{ $labels.role }} replicas of {{ $labels.job }} have another fingerprint, and get no requests. See the gateway's log.
      - alert: DraftmeshRequestsFailing
        expr: |
          sum by (job) (rate(draftmesh_requests_total{job="draftmesh", outcome=~"internal|unavailable"}[5m]))
            / sum by (job) (rate(draftmesh_requests_total{job="draftmesh"}[5m])) > 0.02
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.job }} fail."
      - alert: DraftmeshOverloaded
        expr: |
          sum by (job) (rate(draftmesh_requests_total{job="draftmesh", outcome="resource_exhausted"}[5m]))
            / sum by (job) (rate(draftmesh_requests_total{job="draftmesh"}[5m])) > 0.02
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} turns away {{ $value | humanizePercentage }} of its requests. Add verifiers."
      - alert: DraftmeshSlowFirstToken
        expr: |
          histogram_quantile(0.95, sum by (job, le) (
            rate(gen_ai_server_time_to_first_token_seconds_bucket{job="draftmesh"}[5m]))) > 5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: One request in twenty to {{ $labels.job }} waits {{ $value | humanizeDuration }} for its first token.
      - alert: DraftmeshPreempting
        expr: sum by (job) (rate(draftmesh_preemptions_total{job="draftmesh"}[5m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The verifiers of {{ $labels.job }} keep running out of blocks. Enlarge their pools.
      - alert: DraftmeshHandoffsFailing
        expr: |
          sum by (job) (rate(draftmesh_handoffs_total{job="draftmesh", outcome!~"done|no_prefill_node"}[5m]))
            / sum by (job) (rate(draftmesh_handoffs_total{job="draftmesh"}[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the hand-offs in {{ $labels.job }} fail, so their prompts are computed twice."
      - alert: DraftmeshLosingVerifiers
        expr: sum by (job) (rate(draftmesh_failovers_total{job="draftmesh"}[10m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Answers in {{ $labels.job }} keep losing their verifier. Look for restarts.
