import json
from pathlib import Path

from grms_luigi.report import search
from support.databases import execute_sql
from support.in_process import dispatch_command, run_cli
from support.reports import MARKUP, inspect_report, run_on_named_log, write_report
from support.shop import write_shop

SEARCH_FUNCTION = """
const readMatches = () => all("#matches article").map(article => all("button", article).map(({dataset}) => dataset.id));
const search = query => {
  page.querySelector("input").value = query;
  page.querySelector("input").dispatchEvent(new Event("input"));
  return readMatches();
};
"""
LAYOUT_SCRIPT = """
const matchCount = search("全脂").length;
const textElements = all("body *").filter(element => element.checkVisibility() && element.textContent.trim());
const getFontSize = element => parseFloat(frame.getComputedStyle(element).fontSize) * (element.getCTM?.()?.a ?? 1);
return {
  matchCount,
  matchText: page.querySelector("#matches").innerText,
  text: page.body.innerText,
  active: all("img, link, a, iframe, [src], [href]").length,
  scripts: all("script:not([type])").length,
  fetched: frame.performance.getEntriesByType("resource").length,
  overflow: Math.max(...all("html, section").map(element => element.scrollWidth - element.clientWidth)),
  minFontSize: Math.min(...textElements.map(getFontSize)),
  longest: all(".plot").map(plot => Math.max(...all("rect", plot).map(bar => bar.getBBox().width))),
};
"""
NAMES = {"i001": "Café  MUG", "i002": "Mug rack, café style", "i003": "Stand for i001", "i004": "mug"}


def test_report_draws_plots_and_escapes_names_in_browser():
    run_on_named_log()
    run_on_named_log()  # adds the table of runs
    write_report()
    for observed in inspect_report(SEARCH_FUNCTION + LAYOUT_SCRIPT, widths=(1200, 400, 320)):
        assert MARKUP in observed["matchText"]
        assert MARKUP in observed["text"].replace(observed["matchText"], "")
        assert "Recall@20" in observed["text"]
        assert (observed["active"], observed["scripts"], observed["fetched"], observed["overflow"]) == (0, 1, 0, 0)
        assert observed["minFontSize"] >= 12
        assert [width > 50 for width in observed["longest"]] == [True, True]


def test_search_shows_published_pages_after_rollback(database, monkeypatch):
    monkeypatch.setattr(search, "CHUNK_PRODUCT_COUNT", 7)
    for order_count in (200, 220, 240):
        write_shop(seed=1, orders=order_count)
        dispatch_command("run", "log.csv", "--all", "--db", database, "--rerank", "off")
        if order_count == 220:
            dispatch_command("rollback", "--all", "--db", database)
    Path("log.csv").unlink()  # skips the evaluation
    write_report("--db", database)
    expected_pages = {}
    for item_id, other_id in execute_sql(database, "SELECT gid, other FROM results_similar ORDER BY gid, pos"):
        expected_pages.setdefault(item_id, [item_id]).append(other_id)
    script = f"return [page.body.innerText, {json.dumps(list(expected_pages))}.map(id => search(id)[0])];"
    [(text, pages)] = inspect_report(SEARCH_FUNCTION + script)
    assert pages == list(expected_pages.values())
    assert {len(page) for page in pages} == {21}
    assert "120 more rows" in text
    assert text.count("rolled back") == 1


def test_search_matches_names_ids_and_parents():
    write_shop(seed=1)
    lines = [f'i{index:03},"{NAMES.get(f"i{index:03}", "")}",{"shirt" if index > 37 else ""}\n' for index in range(40)]
    Path("products.csv").write_text("".join(["sku,name,parent\n", *lines, "unsold,Teapot,\n"]), encoding="utf-8")
    dispatch_command("run", "log.csv", "--products", "products.csv")
    Path("log.csv").unlink()
    write_report()
    script = """
    const matches = [" cafe mug", "I001", "MUG", "shirt", "teapot", "(.*", "", "i0"].map(search);
    page.querySelector("#more").click();
    const shownCount = readMatches().length;
    search("i002");
    page.querySelector("#matches li button").click();
    return [matches, shownCount, readMatches()[0]];
    """
    [(matches, shown_count, linked_page)] = inspect_report(SEARCH_FUNCTION + script)
    by_name, by_id, by_word, by_parent, unsold, unknown, empty, _ = ([page[0] for page in pages] for pages in matches)
    assert (by_name, by_id, unsold, unknown, empty) == (["i001", "i002"], ["i001", "i003"], ["unsold"], [], [])
    assert (by_word[0], sorted(by_word), by_parent) == ("i004", ["i001", "i002", "i004"], ["i038", "i039"])
    assert shown_count == 12
    assert linked_page[0] == matches[0][1][1]
    for item_id, *page in (linked_page, matches[4][0]):  # this run published no pages
        printed = run_cli("similar", item_id, "--json")
        assert page == [item["id"] for item in json.loads(printed[printed.index("{") :])["items"]]
