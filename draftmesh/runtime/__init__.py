"""What every process needs: rpc, telemetry, flags, limits, processes and devices."""
