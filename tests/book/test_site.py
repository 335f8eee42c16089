"""The site, built from a fresh clone, in a browser with no network."""

import re
import subprocess
import sys
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
import yaml
from PIL import Image, ImageStat

from booktools.moved import MOVED_PAGES, MOVED_SECTIONS
from booktools.printed import ROOT
from llm_from_scratch.book import overview
from tests.book.browser import chromium_page, fresh_clone
from tests.book.chapters import NOTEBOOKS, cells, figures_of

pytestmark = pytest.mark.slow

PHONE = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}
LAPTOP = {"viewport": {"width": 1280, "height": 800}}
OPEN_FOLDS = "document.querySelectorAll('article details').forEach(fold => fold.open = true)"


def build(clone):
    subprocess.run(["make", "book", f"PYTHON={sys.executable}"], cwd=clone, check=True)
    return clone


@contextmanager
def served(clone):
    handler = partial(SimpleHTTPRequestHandler, directory=clone / "_build" / "html")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    return build(fresh_clone(tmp_path_factory.mktemp("clone")))


@pytest.fixture(scope="module")
def site(clone):
    with served(clone) as address:
        yield address


def check_page(page, path):
    prose = re.sub(r"(?s)```.*?```|`[^`]*`", "", "".join(c.source for c in cells(path, "markdown")))
    if "$" in prose:
        page.wait_for_function(
            "[...document.querySelectorAll('.math')].every(m => m.querySelector('mjx-container'))"
        )
        assert page.locator("mjx-container").count() > 0
        assert page.locator("mjx-merror").count() == 0
        fits = "m => m.getBoundingClientRect().width <= m.closest('div.math').clientWidth + 1"
        assert page.locator("div.math mjx-math").evaluate_all(f"all => all.every({fits})")
    images = page.locator(".lab-figure img")
    assert images.count() == len(figures_of(path))
    assert images.evaluate_all("all => all.every(image => image.naturalWidth > 0 && image.alt)")

    sliders = page.locator(".lab-slider").all()
    assert page.locator("article input, article select, .jupyter-widgets").count() == len(sliders)
    for slider in sliders:
        frames = set()
        for key in ("Home", "ArrowRight", "ArrowRight", "End"):  # idle programs look alike
            slider.locator("input").press(key)
            frames.add(slider.locator("img").get_attribute("src"))
        assert len(frames) > 1, "a slider changes nothing"

    shown = page.locator("article").text_content()
    for cell in cells(path, "code"):  # such as <|im_start|> and <script>
        for output in cell.outputs if "remove-output" not in cell.metadata.get("tags", []) else []:
            for markup in re.findall(r"<[^<>\n]+>", output.get("text", "")):
                assert markup in shown
    assert page.evaluate("document.documentElement.scrollWidth <= window.innerWidth + 1")


def test_every_page_shows_its_mathematics_and_figures_on_a_phone(site):
    with chromium_page(viewport={"width": 390, "height": 800}) as (page, complaints):
        for path in NOTEBOOKS:
            page.goto(f"{site}/book/{path.stem}.html")
            try:
                check_page(page, path)
                assert complaints == []
            except AssertionError as error:
                error.add_note(f"on the page {path.stem}")
                raise
        for doc in (ROOT / "docs").glob("*.md"):
            page.goto(f"{site}/docs/{doc.stem}.html")
            assert page.locator("article h1").is_visible()
        assert complaints == []


def test_every_link_arrives(site, clone):
    """Sphinx checks the links in Markdown, but not the map's, nor those under a title."""
    with chromium_page() as (page, _):
        links = set()
        for path in NOTEBOOKS:
            page.goto(f"{site}/book/{path.stem}.html")
            own = page.locator("article a[href]").evaluate_all("all => all.map(a => a.href)")
            assert f"{site}/book/00_introduction.html#running-the-book" in own
            links |= {link.removeprefix(f"{site}/") for link in own if link.startswith(site)}
    assert any(link.startswith("docs/glossary.html#") for link in links)
    for file, _, anchor in (link.partition("#") for link in links):
        text = (clone / "_build" / "html" / file).read_text(encoding="utf-8")
        assert not anchor or f'id="{anchor}"' in text, (file, anchor)


def test_the_map_a_term_and_its_entry_lead_where_they_say(site):
    with chromium_page(**LAPTOP) as (page, _):
        page.goto(f"{site}/book/05_matrix_products.html")
        page.get_by_label("KV cache: chapter 12").click()
        page.wait_for_url(f"**/{overview.CHAPTERS[12]}.html")
        page.locator("article a[href$='glossary.html#kv-cache']").first.click()
        page.locator("section:target").get_by_role("link", name="Chapter 12").click()
        page.wait_for_url(f"**/{overview.CHAPTERS[12]}.html")


@pytest.mark.parametrize(
    ("url", "buttons"),
    [
        ("", []),
        ("https://gitlab.com/some/book", []),  # Colab cannot open it
        (
            "https://github.com/some/book.git",
            ["https://colab.research.google.com/github/some/book/blob/main/book/06_rope.ipynb"],
        ),
    ],
)
def test_the_colab_button_follows_the_repository(url, buttons, tmp_path):
    clone = fresh_clone(tmp_path)
    config = yaml.safe_load((clone / "_config.yml").read_text(encoding="utf-8"))
    config["repository"]["url"] = url
    config["sphinx"]["config"]["suppress_warnings"] = ["myst.xref_missing"]  # to the other pages
    (clone / "_config.yml").write_text(yaml.safe_dump(config), encoding="utf-8")
    (clone / "_toc.yml").write_text("format: jb-book\nroot: book/06_rope\n")
    with served(build(clone)) as site, chromium_page(**PHONE) as (page, _):
        page.goto(f"{site}/book/06_rope.html")
        shown = page.locator("a[href*='colab.research']:visible").all()
        assert [button.get_attribute("href") for button in shown] == buttons


def test_old_addresses_still_arrive(site):
    with chromium_page() as (page, _):
        for old, new in MOVED_PAGES.items():
            page.goto(f"{site}/book/{old}.html#exercises", wait_until="commit")
            page.wait_for_url(f"{site}/book/{new}.html#exercises")
            assert page.locator("section:target > h2").is_visible()
        for doc, sections in MOVED_SECTIONS.items():
            for old, new in sections.items():
                page.goto("about:blank")
                page.goto(f"{site}/{doc}.html{old}", wait_until="commit")
                page.wait_for_url(re.compile(f"{re.escape(new)}$"))
                assert page.locator("section:target" if "#" in new else "article h1").is_visible()


def test_search_puts_the_teaching_chapter_first_and_skips_set_up_and_drawing(site):
    with chromium_page() as (page, complaints):

        def search(query):
            page.goto(f"{site}/search.html?q={query}")
            page.locator(".search-summary").wait_for()
            found = page.locator("ul.search a").evaluate_all("all => all.map(a => a.pathname)")
            return [re.sub(r".*/|\.html", "", path) for path in found]

        assert search("top-k")[:2] == ["11_sampling", "E_top_k"]
        assert search("KV cache")[0] == "12_kv_cache"
        assert search("rms_norm_kernel")[0] == "04_rms_norm"
        assert search("--max-tokens")
        assert search("invalidate_caches") == search("d.arrow(") == search("[(*") == []
        assert complaints == []


@pytest.mark.parametrize(("menu", "outside"), [("primary", 380), ("secondary", 10)])
def test_closing_a_menu_keeps_the_place(site, menu, outside):
    with chromium_page(**PHONE) as (page, _):
        page.goto(f"{site}/book/05_matrix_products.html")
        page.evaluate("window.MathJax?.startup?.promise")
        page.evaluate("scrollTo({top: 3000, behavior: 'instant'})")
        is_open = page.locator(f"#pst-{menu}-sidebar-checkbox").is_checked
        button = page.locator(f".bd-header-article .{menu}-toggle").bounding_box()
        for spot, opens in (((button["x"] + 10, button["y"] + 10), True), ((outside, 400), False)):
            page.touchscreen.tap(*spot)
            page.wait_for_timeout(1000)  # for the menu to slide, and for any scrolling to end
            assert (is_open(), page.evaluate("scrollY")) == (opens, 3000)


def test_on_a_phone_printed_sentences_wrap_and_tables_do_not(site):
    lines = """all => all.map(line => ({
        text: line.textContent.trim(),
        right: line.getBoundingClientRect().right,
        wraps: new Set([...line.getClientRects()].map(box => box.top)).size > 1,
    }))"""
    with chromium_page(**PHONE) as (page, _):
        printed = []
        for path in NOTEBOOKS[1:8]:
            page.goto(f"{site}/book/{path.stem}.html")
            printed += page.locator(".cell_output pre > span:visible").evaluate_all(lines)
    sentences = [line for line in printed if re.fullmatch(r"\S+( \S+){11,}[a-z]\.", line["text"])]
    rows = [line for line in printed if re.search(r"\S  +\S.*\d$", line["text"])]
    assert sentences
    assert rows
    assert [line for line in sentences if line["right"] > 390] == []
    assert [line for line in rows if line["wraps"]] == []


@pytest.mark.parametrize(("media", "width"), [("screen", 1280), ("screen", 1200), ("print", 680)])
def test_no_code_is_cut_off(site, media, width):
    cut = "all => all.filter(e => e.scrollWidth > e.clientWidth).map(e => e.textContent)"
    with chromium_page(viewport={"width": width, "height": 800}) as (page, _):
        page.emulate_media(media=media)
        for path in NOTEBOOKS:
            page.goto(f"{site}/book/{path.stem}.html")
            page.evaluate(OPEN_FOLDS)
            assert page.locator(".cell_input pre").evaluate_all(cut) == [], path.stem


def test_in_the_dark_diagrams_keep_their_colours_and_the_files_have_no_white_box(site):
    style = "(e, name) => getComputedStyle(e)[name]"
    with chromium_page(**LAPTOP, color_scheme="dark") as (page, _):
        page.goto(f"{site}/book/05_matrix_products.html")
        assert page.locator("html").get_attribute("data-theme") == "dark"
        diagram = page.locator(".lab-figure img[src^='data:image/svg']").first
        assert diagram.evaluate(style, "filter") == "none"
        files = page.locator(".text_html:has(.my-engine)").first
        assert files.evaluate(style, "backgroundColor") == "rgba(0, 0, 0, 0)"
        assert files.evaluate(style, "color") == page.locator("body").evaluate(style, "color")


def test_pages_makes_light_and_dark_contact_sheets(clone):
    command = [sys.executable, "-m", "booktools", "pages"]
    sheets = subprocess.check_output([*command, "00"], cwd=clone, text=True).split()
    brightness = {
        view: ImageStat.Stat(Image.open(sheet).convert("L")).median[0]
        for view in ("wide", "phone")
        for sheet in sheets
        if sheet.endswith(f"00_introduction_{view}_1.png")
    }
    assert brightness["wide"] > 200 > 60 > brightness["phone"]
    refused = subprocess.run([*command, "99"], cwd=clone, text=True, capture_output=True)
    assert "has no page 99" in refused.stderr
