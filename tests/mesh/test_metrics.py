import re
from pathlib import Path

import pytest

from support.scraping import scrape

PAGE = Path(__file__).parents[2] / "docs" / "observability.md"


def test_the_counts_are_those_that_clients_are_told(mesh):
    before = scrape(mesh.local.url)
    options = {"max_tokens": 41, "ignore_eos": True, "cache_salt": "metrics"}
    usages = [mesh.ask(list(range(10, 50)), **options).usage for _ in range(2)]
    mesh.audit()
    after = scrape(mesh.local.url)

    def grew(name, **labels):
        return after(name, **labels) - before(name, **labels)

    assert grew("draftmesh_generated_tokens_total") == 82
    assert grew("draftmesh_prompt_tokens_total") == 80
    assert grew("draftmesh_cached_tokens_total") == usages[1].cached_tokens == 32
    assert grew("draftmesh_steps_total") == sum(usage.speculation.steps for usage in usages) == 18
    assert grew("draftmesh_requests_total", outcome="ok") == 2
    for name in ("time_to_first_token", "time_per_output_token", "request_duration"):
        assert grew(f"gen_ai_server_{name}_seconds_count", gen_ai_request_model="tiny") == 2
    for depth in "1234":
        for name in ("drafted", "accepted"):
            assert grew(f"draftmesh_{name}_tokens_total", source="model", depth=depth) == 16
    for pool in ("target", "draft"):
        assert grew("draftmesh_pool_queried_blocks_total", pool=pool) == 4
        assert grew("draftmesh_pool_hit_blocks_total", pool=pool) == 2
        assert after("draftmesh_pool_blocks", pool=pool) == mesh.pool(name=pool).total_blocks
    assert grew("draftmesh_round_seconds_count") == 16
    assert grew("draftmesh_stage_seconds_count") == 16 * 8


def test_the_stages_add_up_to_the_round(mesh):
    """The round is by the gateway's clock and the stages by the verifier's.

    They differ by how much later an answer's last step was read than its first.
    """
    before = scrape(mesh.local.url)
    for _ in range(8):
        mesh.ask("Hi", max_tokens=250, ignore_eos=True)
    after = scrape(mesh.local.url)
    stages, rounds = (
        after(name) - before(name)
        for name in ("draftmesh_stage_seconds_sum", "draftmesh_round_seconds_sum")
    )
    assert stages == pytest.approx(rounds, rel=0.1)
    for stage in ("draft", "drafter_transport", "verifier_transport", "execute"):
        assert after("draftmesh_stage_seconds_sum", stage=stage) > 0


def test_every_metric_is_documented(mesh):
    mesh.ask("Hi", max_tokens=8, ignore_eos=True)
    samples = scrape(mesh.local.url).samples
    assert {sample.labels["service"] for sample in samples} == set(mesh.processes)
    names = {re.sub("_(bucket|sum|count)$", "", sample.name) for sample in samples}
    documented = set(re.findall(r"`((?:draftmesh_|gen_ai_|vllm:)\w+)`", PAGE.read_text()))
    assert {name for name in names if not name.startswith("process_")} == documented
