import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from support.commands import require_program
from support.meshes import start_mesh

MARKUP = "<img src=x onerror=alert(1)>"
expect.set_options(timeout=30_000)


@pytest.fixture
def page():
    require_program("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()


def test_the_page_shows_the_stages_and_colours_an_answer(page, mesh):
    problems, requested = [], []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda line: line.type == "error" and problems.append(line.text))
    page.on("request", lambda request: requested.append(request.url))
    page.goto(f"{mesh.local.url}/dashboard")
    page.route(
        "**/chat/completions",
        lambda route: route.continue_(
            post_data=route.request.post_data_json | {"structured_outputs": {"choice": [MARKUP]}}
        ),
    )
    page.get_by_label("Prompt").fill("Hello")
    page.get_by_role("button", name="Send").click()

    expect(page.locator("#outcome")).to_have_text(re.compile(r"\d+ tokens, [2-5]\.\d\d a step"))
    expect(page.locator("#answer")).to_have_text(MARKUP)
    assert page.locator("img").count() == 0
    own, drafted = (page.locator(f'#answer [data-source="{s}"]').first for s in ("", "model"))
    expect(own).to_have_css("background-color", "rgba(0, 0, 0, 0)")
    expect(drafted).to_have_css("background-color", re.compile(r"rgba\(34, 197, 94"))
    expect(page.locator("#stages tr")).to_have_text([re.compile(r"\d\.\d\d ms\d+%")] * 8)
    expect(page.locator("#acceptance")).to_contain_text(re.compile(r"model\d+%"))
    expect(page.locator("#cache tr")).to_contain_text(["kvcache target", "kvcache draft"])
    expect(page.locator("#models")).to_contain_text(
        re.compile(r"tinygenerates on cpu, \w+ kernels")
    )
    assert not problems and all(url.startswith(mesh.local.url) for url in requested)


def test_the_page_asks_for_a_key_and_takes_a_model_without_a_chat_template(page, copy):
    (copy / "tokenizer_config.json").write_text("{}")
    with start_mesh(copy, "--api-key=sesame") as mesh:
        page.goto(f"{mesh.local.url}/dashboard")
        expect(page.locator("#status")).to_contain_text("enter the API key")
        for wrong in ("barley", "芝麻"):
            page.get_by_label("API key").fill(wrong)
            expect(page.locator("#status")).to_contain_text("the API key is wrong")
            page.get_by_label("API key").fill("")
            expect(page.locator("#status")).to_contain_text("enter the API key")
        page.get_by_label("API key").fill("sesame")
        page.get_by_label("Prompt").fill("Hello")
        page.get_by_role("button", name="Send").click()
        expect(page.locator("#outcome")).to_contain_text("a step")
        expect(page.locator("#cache")).to_contain_text("kvcache target")
