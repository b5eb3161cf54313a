"""Prints files/flags.yaml: the flags that the chart lets each service have."""

from draftmesh.config import options
from draftmesh.config.flags import flags_of

SERVICES = {
    "gateway": options.GatewayOptions,
    "verifier": options.VerifierOptions,
    "drafter": options.DrafterOptions,
    "kvcache": options.KVCacheOptions,
}

print("# Written by `make stubs`.")
for service, kind in SERVICES.items():
    flags = [flag for flag in flags_of(kind).values() if not flag.positional]
    names = [flag.label[2:] for flag in flags]
    names += [f"no-{flag.label[2:]}" for flag in flags if flag.type is bool]
    print(f"{service}:", *(f"  - {name}" for name in sorted(names)), sep="\n")
