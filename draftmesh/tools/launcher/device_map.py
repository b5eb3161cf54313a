"""Which device each of `serve`'s workers gets."""

from dataclasses import dataclass

from draftmesh.config.options import ServeOptions
from draftmesh.errors import DraftmeshError
from draftmesh.runtime import cuda
from draftmesh.runtime.devices import gpus


@dataclass(frozen=True)
class DeviceMap:
    """As values of `--device`."""

    verifiers: list[str]  # decoding ones, then prefill nodes
    draft: str
    ranks: int

    @property
    def on_gpus(self) -> bool:
        return self.verifiers[0] != "cpu"

    @property
    def shared(self) -> bool:
        """Whether two KV-cache services would have pools on one GPU. The first has the draft's."""
        taken = self._gpus_of(self.verifiers[1:])
        return len(set(self.verifiers)) < len(self.verifiers) or self.draft in taken

    @property
    def draft_apart(self) -> bool:
        """Whether no verifier computes on the draft model's device."""
        return self.on_gpus and self.draft not in self._gpus_of(self.verifiers)

    @property
    def gpus(self) -> set[str]:
        return (self._gpus_of(self.verifiers) | {self.draft}) - {"cpu"} if self.on_gpus else set()

    def _gpus_of(self, verifiers: list[str]) -> set[str]:
        return {f"cuda:{int(name[5:]) + rank}" for name in verifiers for rank in range(self.ranks)}


def map_devices(options: ServeOptions) -> DeviceMap:
    """Assigns GPUs to verifiers round-robin, starting from `--device`."""
    replicas, ranks = options.verifiers + options.prefill, options.parallelism.local.ranks
    verifiers = ["cpu"] * replicas
    if first := gpus(options.device, ranks):
        starts = range(first[0], cuda.device_count() - ranks + 1, ranks)
        verifiers = [f"cuda:{starts[number % len(starts)]}" for number in range(replicas)]
    if not (options.draft_device and options.drafters.draft_model):
        return DeviceMap(verifiers, verifiers[0], ranks)
    draft = gpus(options.draft_device)
    if draft and not first:
        raise DraftmeshError(
            "the draft model would have a GPU and the target none; drop --draft-device"
        )
    return DeviceMap(verifiers, f"cuda:{draft[0]}" if draft else "cpu", ranks)
