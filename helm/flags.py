"""Prints files/flags.yaml: the flags that the chart lets each service have."""

from draftmesh.tools.cli.main import long_flags

print("# Written by `make stubs`.")
for service in ("gateway", "verifier", "drafter", "kvcache"):
    print(f"{service}:", *(f"  - {name}" for name in long_flags(service)), sep="\n")
