"""The models that a gateway serves, each with its text handling, replicas and one fingerprint."""

from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, closing

from draftmesh.config.options import GatewayOptions
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.chat_template import load_templates
from draftmesh.model.checkpoint.pooling import PoolingCheckpoint, open_checkpoint
from draftmesh.model.checkpoint.token_bytes import TokenBytes
from draftmesh.model.checkpoint.vocabulary import Vocabulary
from draftmesh.runtime.transport import PROTOCOL_VERSION
from draftmesh.v1.common_pb2 import Hello
from gateway.chat_formats.markup import MARKERS
from gateway.errors import UnknownModel
from gateway.request.chat import Chat
from gateway.request.images.kept import KeptImages
from gateway.request.job import Job, Jobs
from gateway.request.models import Models
from gateway.request.pooling import PoolingJobs
from gateway.request.prompts import Prompts
from gateway.request.sampling import SamplingRules
from gateway.responses import Responses
from gateway.routing import Relay
from gateway.routing.peers import Peers
from gateway.telemetry import Call


def _text_handling(
    options: GatewayOptions, checkpoint: Checkpoint, vocabulary: Vocabulary
) -> tuple[Jobs, str | None]:
    """Of a model that generates, with its chat template."""
    templates = load_templates(checkpoint.files, vocabulary.named_tokens, options.chat_template)
    parsers = options.tool_call_parser, options.reasoning_parser
    chat = templates and Chat(*templates, *parsers, options.default_chat_template_kwargs or "")
    jobs = Jobs(
        vocabulary,
        Prompts(vocabulary, chat, checkpoint.config.max_length, options.trust_control_tokens),
        SamplingRules(
            checkpoint.files, vocabulary, options.max_logprobs, options.override_generation_config
        ),
        options.allowed_media_domains,
        KeptImages() if options.enable_prefix_caching else None,
    )
    return jobs, templates[0].source if templates else None


class ServedModel:
    def __init__(self, options: GatewayOptions, peers: Peers | None = None) -> None:
        checkpoint = open_checkpoint(options)
        self.name, *self.aliases = options.served_names
        self.vocabulary = vocabulary = Vocabulary(checkpoint)
        self.token_bytes = TokenBytes(vocabulary.tokenizer, MARKERS)
        self.jobs: Jobs
        self.chat_template: str | None = None
        if isinstance(checkpoint, PoolingCheckpoint):
            self.jobs = PoolingJobs(checkpoint, vocabulary, options.chat_template)
        else:
            self.jobs, self.chat_template = _text_handling(options, checkpoint, vocabulary)
        hello = Hello(
            protocol_version=PROTOCOL_VERSION, vocabulary_fingerprint=vocabulary.fingerprint()
        )
        self.relay = Relay(hello, options, peers)

    def name_for(self, jobs: list[Job]) -> str:
        """The model that a reply names."""
        return jobs[0].opening.adapter or self.name

    @asynccontextmanager
    async def answering(self, jobs: list[Job], call: Call) -> AsyncIterator[Responses]:
        """Starts the jobs' answers. Leaving the block stops the work."""
        relay, adapter = self.relay, jobs[0].opening.adapter
        await relay.wait_at_gate(adapter)
        if adapter and adapter not in relay.adapter_names():
            raise UnknownModel(f"model: the adapter {adapter!r} has just been unloaded", "model")
        with closing(Responses(relay, jobs, call)) as responses:
            with relay.gate.using(responses.fingerprint):
                await responses.open(self.token_bytes)
            yield responses


class ModelTable:
    def __init__(self, models: Sequence[ServedModel]) -> None:
        self.default = models[0]
        self._by_name = {model.name: model for model in models}
        if len(models) > 1:
            for model in models:
                model.relay.tolerate_mismatches()

    def __iter__(self) -> Iterator[ServedModel]:
        return iter(self._by_name.values())

    def __getitem__(self, name: str) -> ServedModel:
        """By any name that a request may give. Raises UnknownModel."""
        return self._by_name.get(name) or self._by_name[self.names().model_of(name)]

    def names(self) -> Models:
        """As they are now: adapters come and go with the verifiers that have them."""
        owners = {name: model.name for model in self for name in (model.name, *model.aliases)}
        base = tuple(owners)
        for model in self:
            for adapter in model.relay.adapter_names():
                owners.setdefault(adapter, model.name)
        ready = (model for model in self if model.relay.ready)
        hellos = {model.name: model.relay.verifier_hello() for model in ready}
        contexts = {name: hello.max_model_len for name, hello in hellos.items()}
        images = {
            name: hello.image_input for name, hello in hellos.items() if hello.image_input.fit
        }
        return Models(base, tuple(owners)[len(base) :], owners, contexts, images)
