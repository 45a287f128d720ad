"""Draws page.png from a real `foretell serve`. It needs the dev extra and Chromium.

Its arguments go to the server, as in `--model ./SmolLM2-1.7B-Q4_K_M.gguf`.
"""

import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

PORT = 8765
QUESTION = "Write a Python function that tells whether a word is a palindrome. Be brief."


def is_listening():
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", PORT)) == 0


command = [sys.executable, "-m", "foretell", "serve", "--port", str(PORT), *sys.argv[1:]]
with subprocess.Popen(command) as server, sync_playwright() as driver:
    try:
        while server.poll() is None and not is_listening():
            time.sleep(0.2)
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1000, "height": 720}, device_scale_factor=1.5)
        page.set_default_timeout(120_000)
        page.goto(f"http://127.0.0.1:{PORT}")
        page.get_by_role("option").wait_for(state="attached")
        page.wait_for_timeout(4000)  # for the draft to load
        page.get_by_label("Who guessed").check()
        page.get_by_label("Message", exact=True).fill(QUESTION)
        page.keyboard.press("Enter")
        page.get_by_role("button", name="Run without drafts").click()
        page.locator(".verdict").wait_for()
        page.screenshot(path=Path(__file__).with_name("page.png"))
    finally:
        server.terminate()
