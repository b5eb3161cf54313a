"""The dashboard in Chromium, against a scripted server and a clock that the test moves."""

import json
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from draftmesh.config.drafters import METHODS
from gateway.frontends.dashboard import _page
from support.commands import require_program

expect.set_options(timeout=30_000)
MODEL = {"name": "tiny", "generates": True, "device": "cpu", "kernels": "avx2", "context": 256}
SOURCES = [*(METHODS.keys() - {"grpc"}), "prediction"]
PHONE, LAPTOP = {"width": 320, "height": 568}, {"width": 1280, "height": 640}


def scrape(rounds=0, queried=0, hits=0, started=1, down=()):
    """Each round gives two tokens, and one sequence runs."""
    by_service = {
        "gateway": [
            ("draftmesh_round_seconds_count", "", rounds),
            ("draftmesh_steps_total", "", rounds),
            ("draftmesh_generated_tokens_total", "", 2 * rounds),
            ("draftmesh_stage_seconds_sum", 'stage="execute",', 1.5 * rounds),
        ],
        "verifier": [
            ("draftmesh_sequences", 'state="running",', 1),
            ("draftmesh_step_rows_count", "", 1),
            ("draftmesh_draft_spent_seconds_total", 'source="prediction",', 1.5),
            *(
                (f"draftmesh_{kind}_tokens_total", f'source="prediction",depth="{depth}",', 9)
                for kind in ("drafted", "accepted")
                for depth in range(1, 7)
            ),
        ],
        "model2-verifier2-kvcache": [
            ("process_start_time_seconds", "", started),
            ("draftmesh_pool_blocks", 'pool="target",state="held",', 1_000_000),
            ("draftmesh_pool_queried_blocks_total", 'pool="target",', queried),
            ("draftmesh_pool_hit_blocks_total", 'pool="target",', hits),
        ],
    }
    lines = []
    for service, samples in by_service.items():
        is_up = not service.endswith(down)
        for name, labels, value in [("draftmesh_up", "", int(is_up)), *samples * is_up]:
            lines.append(f'{name}{{{labels}service="{service}"}} {value}')
    return "\n".join(lines)


class Dashboard:
    """No request leaves the browser. One for an answer waits in `asked`."""

    def __init__(self, page):
        self.page, self.metrics, self.models, self.asked = page, scrape(), [MODEL], []
        html, policy = _page()
        headers = {"content-security-policy": policy, "content-type": "text/html"}
        page.route("**/dashboard", lambda route: route.fulfill(body=html, headers=headers))
        page.route("**/dashboard/models", lambda route: route.fulfill(json=self.models))
        page.route("**/metrics", self._scraped)
        page.route("**/v1/**", lambda route: self.asked.append(route))
        page.clock.install(time=0)
        page.clock.pause_at(3600)
        page.goto("http://127.0.0.1/dashboard")
        expect(page.locator("#status")).to_have_text("Since the start")

    def _scraped(self, route):
        if self.metrics == "dead":
            route.abort()
        elif self.metrics != "hung":
            route.fulfill(body=self.metrics)

    def poll(self, metrics):
        self.metrics = metrics
        self.page.locator("#status").evaluate("status => status.replaceChildren()")
        self.page.clock.run_for(2000)
        if metrics == "hung":
            self.page.clock.run_for(5000)
        expect(self.page.locator("#status")).not_to_be_empty()

    def figure(self, name):
        return self.page.locator(f'#figures div:has(small:text-is("{name}")) b').text_content()

    def hits(self):
        return self.page.locator("#cache td").last.text_content()

    def send(self, clicks=1):
        self.page.get_by_label("Prompt").fill("Hello")
        with self.page.expect_request("**/v1/**"):
            self.page.get_by_role("button", name="Send").click(click_count=clicks)
        while not self.asked:
            self.page.wait_for_timeout(10)

    def answer(self, tokens):
        chunks = [{"choices": [{"text": text, "source": source}]} for text, source in tokens]
        chunks.append(
            {"choices": [], "usage": {"completion_tokens": 4, "speculation": {"steps": 2}}}
        )
        self.asked.pop().fulfill(body="".join(f"data: {json.dumps(each)}\n\n" for each in chunks))
        expect(self.page.locator("#outcome")).to_have_text("4 tokens, 2.00 a step")


@pytest.fixture(scope="module")
def browser():
    require_program("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def dashboard(browser):
    with browser.new_page() as page:
        yield Dashboard(page)


def test_a_double_click_sends_once_and_stop_needs_no_prompt(dashboard):
    page = dashboard.page
    dashboard.send(clicks=2)
    assert len(dashboard.asked) == 1
    dashboard.answer([("a", "")])

    dashboard.send()
    page.get_by_label("Prompt").fill("")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#outcome")).to_have_text("Stopped")
    expect(page.locator("#send")).to_have_text("Send")


def test_a_restart_leaves_the_figures_right(dashboard):
    dashboard.poll(scrape(queried=10, hits=5))
    dashboard.page.reload()
    expect(dashboard.page.locator("#cache")).to_contain_text("50%")
    # Both counters pass their old values, so only the start's time shows this restart.
    dashboard.poll(scrape(rounds=1, queried=12, hits=9, started=2))
    assert dashboard.hits() == "75%"
    # One falls, and the other does not.
    dashboard.poll(scrape(rounds=2, queried=12, hits=3, started=2))
    assert dashboard.hits() == "50%"


@pytest.mark.parametrize("missed", [scrape(rounds=1, down="kvcache"), "dead"])
def test_a_missed_scrape_leaves_the_figures_right(dashboard, missed):
    dashboard.metrics = scrape(queried=1000, hits=1000)
    dashboard.page.reload()
    expect(dashboard.page.locator("#cache")).to_contain_text("100%")
    dashboard.poll(missed)
    for rounds in range(2, 20):  # until the missed one has left the window
        dashboard.poll(scrape(rounds, 1000 + 2 * rounds, 1000 + rounds))
        assert dashboard.hits() == "50%"
    assert dashboard.figure("tokens/s") == "1.0"


@pytest.mark.parametrize("fault", ["dead", "hung", scrape(rounds=10, down="verifier")])
def test_a_server_that_does_not_answer_shows_no_rate_and_nothing_running(dashboard, fault):
    dashboard.poll(scrape(rounds=10))
    assert (dashboard.figure("tokens/s"), dashboard.figure("running")) == ("10.0", "1")
    dashboard.poll(fault)
    assert (dashboard.figure("tokens/s"), dashboard.figure("running")) == ("\u2013", "\u2013")
    expect(dashboard.page.locator("#status.problem")).to_contain_text(
        "not answer", ignore_case=True
    )


def test_each_source_has_its_own_colour_and_the_legend_explains_it(dashboard):
    sources = ["", *SOURCES, "constructor"]
    dashboard.send()
    dashboard.answer([("word ", source) for source in sources * 2])
    colours = "spans => spans.map((span) => getComputedStyle(span).backgroundColor)"
    tokens, legend = (dashboard.page.locator(f"#{at} span") for at in ("answer", "legend"))
    assert tokens.evaluate_all(colours) == legend.evaluate_all(colours) * 2
    assert len(set(legend.evaluate_all(colours))) == len(sources)
    plain, *known, other = dashboard.page.locator("#legend li").all_text_contents()
    assert plain.startswith("plain text sampled by the model") and "another drafter" in other
    assert len({line.partition(" ")[2] for line in [*known, other]}) == len(SOURCES) + 1


@pytest.mark.parametrize("size", [PHONE, LAPTOP])
def test_the_answers_end_is_in_view_and_no_table_is_cut_off(dashboard, size):
    page = dashboard.page
    page.set_viewport_size(size)
    dashboard.models = [MODEL | {"name": "/models/" + "long" * 30}, MODEL]
    dashboard.poll(scrape(rounds=1, queried=1, hits=1))
    dashboard.send()
    dashboard.answer([("a line\n", "")] * 100 + [("end", "self")])
    expect(page.locator("#answer span").last).to_be_in_viewport(ratio=0.9)
    too_wide = "all => all.filter((e) => e.scrollWidth > e.clientWidth).map((e) => e.outerHTML)"
    assert page.locator("html, section").evaluate_all(too_wide) == []


def test_any_model_that_generates_can_be_asked(dashboard):
    page, embedder = dashboard.page, MODEL | {"name": "mini", "generates": False}
    dashboard.models = [embedder, MODEL | {"adapters": ["sql"]}, {"name": "b", "generates": True}]
    dashboard.poll(scrape())
    expect(page.locator("option")).to_have_text(["tiny", "sql", "b"])
    expect(page.locator("#models small")).to_contain_text(["embeds", "generates", "no verifier"])
    page.get_by_label("Model").select_option("sql")
    dashboard.poll(scrape())
    dashboard.send()
    assert dashboard.asked[0].request.post_data_json["model"] == "sql"

    dashboard.models = [embedder]
    dashboard.poll(scrape())
    expect(page.get_by_label("Prompt")).to_be_hidden()
