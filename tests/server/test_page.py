"""The page, in a real browser."""

import shutil
import threading

import pytest
from playwright.sync_api import expect, sync_playwright

from foretell.engine import round as rounds
from foretell.engine.round import Loop

import actors

BROWSER = shutil.which("chromium") or shutil.which("google-chrome")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not BROWSER, reason="it needs Chromium")]

ANSWER = (
    "<think>Let me see.</think># Tides\n\nUp, down, up, down.\n\n```py\nif a < b: go()\n```\n\nEnd."
)
HOSTILE = (
    "<script>window.ran = 1</script> <img src=/a onerror='window.ran = 1'> <b>b</b>\n\n"
    "![x](/v1/picture) [run](javascript:window.ran=1) [data](data:text/html,a) <javascript:a()>\n\n"
    '```"><svg onload=window.ran=1>\n</code></pre><iframe src=/a>\n```\n\n[fine](https://example.org/)'
)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=BROWSER)


@pytest.fixture
def visit(browser, start, target):
    context, faults = browser.new_context(permissions=["clipboard-read", "clipboard-write"]), []

    def begin(says=ANSWER, **settings):
        server, page = start(loaded=actors.loaded(target, says), **settings), context.new_page()
        page.server, page.asked = server, []
        page.on("pageerror", faults.append)
        page.on(
            "console", lambda line: "Content Security" in line.text and faults.append(line.text)
        )
        page.on("request", lambda request: page.asked.append(request.url.removeprefix(server.url)))
        page.on("dialog", lambda question: question.accept())
        page.goto(server.url)
        return page

    yield begin
    context.close()
    assert not faults


def ask(page, text="Why?", answers=1):
    expect(page.get_by_label("Model")).to_have_value("tiny")
    page.keyboard.type(text)
    page.keyboard.press("Enter")
    expect(page.get_by_text("a second")).to_have_count(answers)


def last_prompt(page):
    return page.server.model.tokenizer.decode(page.server.model.prompts[-1])


def test_a_chat_by_keyboard_streams_markdown_and_survives_a_reload(visit):
    page = visit()
    ask(page)
    ask(page, "And?", 2)
    assert "Why?" in last_prompt(page)
    page.reload()
    expect(page.get_by_role("heading", name="Tides")).to_have_count(2)
    expect(page.locator(".reasoning .text").first).to_be_hidden()
    page.get_by_text("Reasoning").first.click()
    expect(page.locator(".reasoning .text").first).to_have_text("Let me see.")
    page.get_by_label("Copy the code").first.click()
    assert page.evaluate("navigator.clipboard.readText()") == "if a < b: go()\n"
    page.get_by_role("button", name="New chat").click()
    expect(page.locator(".turn")).to_have_count(0)
    page.get_by_role("button", name="Why?", exact=True).click()
    expect(page.locator(".turn")).to_have_count(4)
    page.get_by_label("Delete Why?").click()
    page.reload()
    expect(page.locator(".turn, #chat-list li")).to_have_count(0)


def test_settings_edits_and_retries_reach_the_server(visit):
    page = visit()
    page.get_by_role("button", name="Settings").click()
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Most tokens").fill("20")
    page.get_by_role("button", name="Done").click()
    page.get_by_label("Message", exact=True).focus()
    ask(page)
    expect(page.locator(".figures")).to_contain_text("20 tokens")
    page.get_by_role("button", name="Edit").click()
    page.get_by_label("Edited message").fill("How?")
    with page.expect_response("**/chat/completions"):
        page.keyboard.press("Enter")
    expect(page.get_by_text("a second")).to_have_count(1)
    with page.expect_response("**/chat/completions"):
        page.get_by_role("button", name="Retry").click()
    expect(page.locator(".turn")).to_have_count(2)
    assert [word in last_prompt(page) for word in ("Be brief.", "How?", "Why?")] == [
        True,
        True,
        False,
    ]
    assert len(page.server.model.prompts) == 3


def test_tokens_are_tinted_and_the_run_without_drafts_has_the_same_text(visit):
    page = visit()
    ask(page)
    page.get_by_label("Who guessed").check()
    expect(page.locator(".tinted .text")).to_have_text(ANSWER)
    expect(page.locator(".tinted span[data-source=lookup]").first).to_be_visible()
    with page.expect_request("**/chat/completions") as sent:
        page.get_by_role("button", name="Run without drafts").click()
    expect(page.locator(".verdict")).to_contain_text("The same text")
    assert sent.value.post_data_json["draft"] == "none"


def test_texts_that_differ_are_not_called_the_same(visit):
    says = ["One."]
    page = visit(lambda _: says[0])
    ask(page)
    says[0] = "Two."
    page.get_by_role("button", name="Run without drafts").click()
    expect(page.locator(".verdict")).to_contain_text("The texts differ")


def test_a_long_prompt_shows_its_progress_and_can_be_stopped(visit, monkeypatch):
    page, rounds_left, run = visit(), threading.Semaphore(2), Loop.run_round
    monkeypatch.setattr(rounds, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(
        Loop, "run_round", lambda *given: (rounds_left.acquire(timeout=10), run(*given))
    )
    page.get_by_label("Message", exact=True).fill("a" * 900)
    page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_contain_text("Reading the prompt: 25 of")
    page.keyboard.press("Escape")
    expect(page.get_by_label("Message", exact=True)).to_have_value("a" * 900)
    expect(page.locator(".turn")).to_have_count(0)
    rounds_left.release(1000)


def test_an_answer_that_is_stopped_keeps_its_start(visit, monkeypatch):
    page, rounds_left, run = visit("abcdefghijklmnop"), threading.Semaphore(6), Loop.run_round
    monkeypatch.setattr(
        Loop, "run_round", lambda *given: (rounds_left.acquire(timeout=10), run(*given))
    )
    page.keyboard.type("Why?\n")
    expect(page.locator(".markdown")).to_contain_text("abc")
    page.get_by_role("button", name="Stop").click()
    rounds_left.release(1000)
    page.reload()
    expect(page.locator(".figures")).to_have_text("stopped")
    expect(page.locator(".markdown")).to_contain_text("abc")


def test_a_refusal_says_what_to_do_and_loses_nothing(visit):
    page = visit()
    page.get_by_label("Message", exact=True).fill("a" * 5000)
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("Start a new chat")
    expect(page.get_by_label("Message", exact=True)).to_have_value("a" * 5000)


def test_html_and_scripts_stay_text(visit):
    page = visit(f"<think><img src=/a></think>{HOSTILE}")
    ask(page, "<img src=/a onerror='window.ran = 1'>")
    expect(page.get_by_role("link", name="fine")).to_be_visible()
    expect(page.locator(".markdown")).to_contain_text("<script>window.ran = 1</script>")
    expect(page.locator("body :is(script, img, svg, iframe), .markdown b")).to_have_count(0)
    links = page.locator(".markdown a").evaluate_all("links => links.map(each => each.href)")
    assert [link for link in links if not link.startswith(page.server.url)] == [
        "https://example.org/"
    ]
    assert page.evaluate("window.ran") is None
    assert not {"/a", "/v1/picture"} & set(page.asked)


def test_it_asks_for_a_key_and_fits_a_phone(visit):
    page = visit(api_key="secret")
    page.set_viewport_size({"width": 340, "height": 640})
    for key in ("wrong", "secret"):
        page.get_by_label("API key").fill(key)
        with page.expect_response("**/v1/models"):
            page.keyboard.press("Enter")
    ask(page)
    assert page.evaluate("document.documentElement.scrollWidth") == 340
    assert "secret" not in page.evaluate("JSON.stringify(localStorage)")
    page.get_by_role("button", name="Chats").click()
    expect(page.get_by_role("button", name="New chat")).to_be_visible()
