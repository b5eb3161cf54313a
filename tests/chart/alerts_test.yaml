# For `promtool test rules`.
rule_files: [../../helm/files/alerts.yaml]
tests:
  - name: a healthy mesh
    interval: 1m
    input_series:
      - {series: 'draftmesh_open_requests{job="draftmesh"}', values: 3x60}
      - {series: 'draftmesh_ready_replicas{job="draftmesh", role="verifier"}', values: 1x60}
      - {series: 'draftmesh_ready_replicas{job="draftmesh", role="drafter"}', values: 1x60}
      # A rolling upgrade is under way.
      - {series: 'draftmesh_excluded_replicas{job="draftmesh", role="verifier"}', values: 0x30 1x30}
      - {series: 'draftmesh_requests_total{job="draftmesh", outcome="ok"}', values: 0+100x60}
      - {series: 'draftmesh_requests_total{job="draftmesh", outcome="cancelled"}', values: 0+50x60}
      - {series: 'draftmesh_requests_total{job="draftmesh", outcome="internal"}', values: 0+1x60}
      - {series: 'draftmesh_requests_total{job="draftmesh", outcome="resource_exhausted"}', values: 0+1x60}
      - {series: 'draftmesh_handoffs_total{job="draftmesh", outcome="done"}', values: 0+100x60}
      - {series: 'draftmesh_handoffs_total{job="draftmesh", outcome="late"}', values: 0+1x60}
      - {series: 'draftmesh_preemptions_total{job="draftmesh"}', values: 0+1x60}
      - {series: 'draftmesh_failovers_total{job="draftmesh"}', values: 0x45 8x15}
      - {series: 'gen_ai_server_time_to_first_token_seconds_bucket{job="draftmesh", le="1"}', values: 0+100x60}
      - {series: 'gen_ai_server_time_to_first_token_seconds_bucket{job="draftmesh", le="+Inf"}', values: 0+100x60}
      # Another mesh's trouble is not this one's.
      - {series: 'draftmesh_ready_replicas{job="other", role="verifier"}', values: 0x60}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 50m, exp_samples: []}

  - name: everything wrong at once
    interval: 1m
    input_series:
      - {series: 'draftmesh_ready_replicas{job="draftmesh", role="verifier"}', values: 0x60}
      - {series: 'draftmesh_ready_replicas{job="draftmesh", role="drafter"}', values: 0x60}
      - {series: 'draftmesh_excluded_replicas{job="draftmesh", role="verifier"}', values: 1x60}
      - {series: 'draftmesh_requests_total{job="draftmesh", outcome="ok"}', values: 0+100x60}
      - {series: 'draftmesh_requests_total{job="draftmesh", outcome="unavailable"}', values: 0+10x60}
      - {series: 'draftmesh_requests_total{job="draftmesh", outcome="resource_exhausted"}', values: 0+10x60}
      - {series: 'draftmesh_handoffs_total{job="draftmesh", outcome="done"}', values: 0+100x60}
      - {series: 'draftmesh_handoffs_total{job="draftmesh", outcome="failed"}', values: 0+50x60}
      - {series: 'draftmesh_preemptions_total{job="draftmesh"}', values: 0+60x60}
      - {series: 'draftmesh_failovers_total{job="draftmesh"}', values: 0+1x60}
      - {series: 'gen_ai_server_time_to_first_token_seconds_bucket{job="draftmesh", le="10"}', values: 0+50x60}
      - {series: 'gen_ai_server_time_to_first_token_seconds_bucket{job="draftmesh", le="+Inf"}', values: 0+100x60}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing", job="draftmesh"})
        eval_time: 50m
        exp_samples:
          - {labels: '{alertname="DraftmeshNoGateway"}', value: 1}
          - {labels: '{alertname="DraftmeshNoVerifier"}', value: 1}
          - {labels: '{alertname="DraftmeshRoleMissing"}', value: 1}
          - {labels: '{alertname="DraftmeshReplicasExcluded"}', value: 1}
          - {labels: '{alertname="DraftmeshRequestsFailing"}', value: 1}
          - {labels: '{alertname="DraftmeshOverloaded"}', value: 1}
          - {labels: '{alertname="DraftmeshSlowFirstToken"}', value: 1}
          - {labels: '{alertname="DraftmeshPreempting"}', value: 1}
          - {labels: '{alertname="DraftmeshHandoffsFailing"}', value: 1}
          - {labels: '{alertname="DraftmeshLosingVerifiers"}', value: 1}
