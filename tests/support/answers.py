"""Gives a gateway's parsers an answer, with no model."""

import json

from draftmesh import join
from draftmesh.model.checkpoint.token_bytes import TokenBytes
from draftmesh.v1.common_pb2 import FinishReason, Open
from draftmesh.v1.gateway_pb2 import GenerateRequest, GenerateResponse
from draftmesh.v1.verifier_pb2 import Update
from gateway.answer import Answer, UsageCounter
from gateway.chat_formats import parser_for
from gateway.request.job import Job

STOP, LENGTH = FinishReason.FINISH_REASON_STOP, FinishReason.FINISH_REASON_LENGTH
CALLED = FinishReason.FINISH_REASON_TOOL_CALLS


def parse(markup, pieces):
    parser, responses = parser_for(markup), [GenerateResponse() for _ in range(len(pieces) + 1)]
    for piece, response in zip(pieces, responses, strict=False):
        parser.add(piece, response)
    parser.finish("", responses[-1])
    return responses


def answer(vocabulary, markup, tokens, reason=STOP):
    """The joined answer and its usage, if the model gives these tokens."""
    request = GenerateRequest(skip_special_tokens=True)  # as by default
    counter, job = UsageCounter(), Job(request, Open(), markup, b"")
    made = Answer(job, 0, TokenBytes(vocabulary.tokenizer), counter)
    ending = [*vocabulary.end_tokens] if reason == STOP else []
    made.step(Update(token_ids=tokens + ending, finish_reason=reason), {})
    return join(made.take()), counter.usage()


def calls_of(whole):
    return [(call.name, json.loads(call.arguments)) for call in whole.tool_calls]


def accepts(grammars, grammar, tokens):
    matcher = grammars.matcher(grammar)
    return matcher.consume_tokens(tokens) and matcher.is_accepting()
