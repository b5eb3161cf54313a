"""What drafts, by the values."""

import pytest

from chart.layouts import MODEL, pods, services
from support.kubernetes import render

DRAFT_MODEL, LOOKUPS = "/models/small", ("suffix", "recycle")


@pytest.mark.parametrize(
    ("values", "in_verifier", "in_drafter"),
    [
        ({}, (), None),
        ({"verifier": {"flags": {"drafter": "self"}}}, ("self",), None),
        (
            {"drafter": {"model": DRAFT_MODEL}, "verifier": {"flags": {"drafter": "auto"}}},
            LOOKUPS,
            ("ngram", f"model:{DRAFT_MODEL}"),
        ),
        ({"drafter": {"ngram": False}}, (), None),
        ({"drafter": {"enabled": False, "model": DRAFT_MODEL}}, (), None),
        ({"drafter": {"enabled": True}}, (), ("ngram",)),
        ({"drafter": {"ngram": True}}, (), ("ngram",)),
        ({"drafter": {"flags": {"ngram-max-match": 3}}}, (), ("ngram",)),
        ({"drafter": {"model": DRAFT_MODEL}}, LOOKUPS, ("ngram", f"model:{DRAFT_MODEL}")),
        (
            {
                "drafter": {"model": DRAFT_MODEL, "ngram": False},
                "verifier": {"flags": {"drafter": "mtp"}},
            },
            ("mtp",),
            (f"model:{DRAFT_MODEL}",),
        ),
    ],
)
def test_a_service_is_given_only_the_drafters_that_the_values_ask_for(
    values, in_verifier, in_drafter
):
    objects = render(model=MODEL, prefill={"enabled": True}, **values)
    running = {role: services(pod) for role, pod in pods(objects).items()}
    verifier, prefill = (running[role]["verifier"] for role in ("verifier", "prefill"))
    assert verifier.drafter == prefill.drafter == in_verifier
    assert (verifier.draft_tokens, prefill.draft_tokens) == (None, None if in_verifier else 0)
    assert (running["drafter"]["drafter"].drafter if "drafter" in running else None) == in_drafter
    assert bool(running["gateway"]["gateway"].drafter_address) == bool(in_drafter)
