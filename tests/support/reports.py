"""Write the report, and read it as text or in Chromium."""

import csv
import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

from support.in_process import dispatch_command
from support.learnable_logs import generate_rows
from support.requirements import require_dependency

MARKUP = "<img src=x onerror=\"document.title='run'\"> 全脂牛奶 & {{ 7 * 7 }}</table></script><!--<script>"
CHROMIUM_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --allow-file-access-from-files"
)
# The report may run no script but its own, so a page around it drives it, in one frame for each width.
INSPECTOR = """<meta charset="utf-8"><pre></pre>%s<script>
onload = () => {
  document.querySelector("pre").textContent = JSON.stringify(Array.from(frames, frame => {
    const page = frame.document, all = (selector, root = page) => [...root.querySelectorAll(selector)];
    %s
  }));
};
</script>"""


def write_report(*flags):
    dispatch_command("report", "--output", "report.html", *flags)
    return Path("report.html").read_text(encoding="utf-8")


def run_on_named_log():
    with open("log.csv", "w", newline="", encoding="utf-8") as file:
        rows = [(row.user and f"{row.user}@example.com", row.item, row.count, MARKUP) for row in generate_rows()]
        csv.writer(file).writerows([("email", "sku", "qty", "title"), *rows, ("x@example.com", "a", "private", "")])
    dispatch_command("run", "log.csv", "--max-bad-rows", 1, "--output", "lists.tsv")


def extract_section_text(page, section):
    inside = re.search(f'<section id="{section}">(.*?)</section>', page, re.S)[1]
    return " ".join(html.unescape(re.sub("<[^>]+>", " ", inside)).split())


def inspect_report(function_body, widths=(1200,)):
    """Return what the JavaScript `function_body` returns for report.html at each width. It has `page` and `all`."""
    require_dependency(chromium := shutil.which("chromium") or shutil.which("chromium-browser"), "Chromium")
    inspector = Path("inspector.html").absolute()
    frames = "".join(f'<iframe src="report.html" width="{width}"></iframe>' for width in widths)
    inspector.write_text(INSPECTOR % (frames, function_body), encoding="utf-8")
    flags = [*CHROMIUM_FLAGS.split(), f"--user-data-dir={inspector.parent}/profile"]
    if os.geteuid() == 0:
        flags.append("--no-sandbox")
    dom = subprocess.run([chromium, *flags, "--dump-dom", inspector.as_uri()], capture_output=True, timeout=120).stdout
    return json.loads(html.unescape(re.search("<pre>(.*?)</pre>", dom.decode())[1]))
