"""report.html in chromium, as a reader uses it."""

import json
import math
import re
import shutil
import subprocess
from functools import cache
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

import posx
from posx.config.sections import ReportSettings
from posx.reports.render import html
from tests.helpers import SIX
from tests.reports.made_up import (
    document_of,
    fine_tuned,
    made_up_folder,
    made_up_rows,
    seeds,
)

pytestmark = pytest.mark.needs("chromium")

OFFLINE = "--disable-gpu --disable-quic --no-first-run --disable-background-networking"
OFFLINE += " --disable-component-update --disable-sync"
LAPTOP, PHONE = {"width": 1280, "height": 720}, {"width": 360, "height": 700}
SIZES = pytest.mark.parametrize("size", [LAPTOP, PHONE], ids=["laptop", "phone"])


def falling(task, encodings, lengths=7):
    """Scores that fall with length, each encoding's at its own rate, and that end in ties."""
    rows = []
    for place, encoding in enumerate(encodings):
        scores = [max(0, 1 - step / (2 + place)) for step in range(lengths)]
        rows += seeds(scores, {"task": task, "encoding": encoding}, count=2)
    return rows


def text_rows():
    rows = []
    for encoding, start, rise in (("shaw", 2, 0.02), ("alibi", 2.2, 0.01), ("nope", 2.85, 0.2)):
        columns = {"metrics": "bits_per_byte", "baseline": "bigram", "baseline_bits": 3.468}
        for row in seeds([0] * 5, {"encoding": encoding}, **columns):
            bits = start + rise * math.log2(row.length / 64) + 0.02 * (row.seed - 1)
            rows.append(row.model_copy(update={"bits_per_byte": bits}))
    return rows


@cache
def report(name, baseline=None, **look):
    if name == "text":
        rows = text_rows()
    elif name == "wide":
        rows = falling(
            "copy", ["xl", "fox", *({"name": "rope", "base": n} for n in range(2, 23))], 4
        )
    else:
        rows = falling("copy", SIX) + falling("recall", SIX) + falling("reverse", ["rope"])
    return html.page(document_of(rows, baseline=baseline, look=ReportSettings(**look)))


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        path = shutil.which("chromium")
        yield playwright.chromium.launch(executable_path=path, args=OFFLINE.split())


@pytest.fixture
def visit(browser):
    """Opens a page from a file. It may raise no error, and fetch nothing."""
    pages = []
    faults = []

    def open_page(text, size=LAPTOP, **options):
        Path("report.html").write_text(text, "utf-8")
        pages.append(page := browser.new_page(viewport=size, **options))
        page.on("pageerror", faults.append)
        page.on("console", faults.append)
        page.on("request", lambda sent: ".html" in sent.url or faults.append(sent.url))
        page.goto(Path("report.html").resolve().as_uri())
        return page

    yield open_page
    for page in pages:
        page.close()
    assert not faults


def seen(page, selector):
    return page.locator(f"{selector} >> visible=true")


def marks(page, start=""):
    return seen(page, f'.series [aria-label^="{start}"]' if start else ".series [aria-label]")


def centre(element):
    box = element.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def point_at(page, mark):
    page.mouse.move(*centre(mark))
    return seen(page, "output").inner_text()


def to_chart(page):
    seen(page, "figure > svg").evaluate("chart => chart.scrollIntoView({block: 'center'})")
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")


def test_menu_chart_and_tables_agree_after_back_and_reload(visit):
    page = visit(report("main"))

    def agree(title):
        expect(seen(page, "figure")).to_contain_text(title)
        menus = page.locator("option:checked").all_inner_texts()
        assert seen(page, "h3").first.inner_text().startswith(title) and ": ".join(menus) == title

    page.select_option("#task", label="recall, trained at 64")
    page.select_option("#score", "token_accuracy")
    Path("other.html").write_text("<p>Elsewhere")
    page.goto(Path("other.html").resolve().as_uri())
    for move in (page.go_back, page.reload):
        move()
        agree("recall, trained at 64: token accuracy (teacher-forced)")
    page.get_by_role("link", name="reverse, trained at 64").click()
    agree("reverse, trained at 64: exact match")
    page.go_back()
    agree("recall, trained at 64: token accuracy (teacher-forced)")


@SIZES
def test_each_mark_reads_as_its_cell_with_all_that_coincide(visit, size):
    page = visit(report("main"), size)
    to_chart(page)
    cells = seen(page, "table").first.evaluate("""table => Object.fromEntries(
        [...table.tBodies[0].rows].flatMap(row => [...row.cells].map((cell, n) => [
            `${row.cells[0].innerText} at ${parseInt(table.rows[0].cells[n].innerText)}`,
            cell.innerText.replaceAll("\\n", " ")])))""")
    spots = marks(page).evaluate_all("""marks => marks.map(mark => {
        const { x, y, width, height } = mark.getBoundingClientRect();
        return [mark.getAttribute("aria-label"), x + width / 2, y + height / 2] })""")
    assert len(spots) > 40
    for text, x, y in {(round(x), round(y)): (text, x, y) for text, x, y in spots}.values():
        page.mouse.move(x, y)
        read = seen(page, "output").inner_text()
        assert text in read
        assert all(other in read for other, a, b in spots if abs(a - x) + abs(b - y) < 2)
    for text, *_ in spots:
        place, _, value = text.partition(": ")
        assert cells[place].startswith(value)


@SIZES
def test_the_read_out_is_in_view_and_never_stale(visit, size):
    page = visit(report("wide"), size)
    to_chart(page)
    for mark in (marks(page, "xl at").first, marks(page, "xl at").last):
        assert "xl at" in point_at(page, mark)
        expect(seen(page, "output")).to_be_in_viewport(ratio=0.99)
    for change in (
        lambda: page.mouse.move(2, 2),
        lambda: seen(page, "figure input").first.evaluate("box => box.click()"),
        lambda: page.select_option("#score", "token_accuracy"),
        lambda: page.mouse.wheel(0, 2000),
    ):
        point_at(page, marks(page, "xl at").first)
        change()
        expect(seen(page, "output")).to_have_count(0)
        to_chart(page)


def test_a_tap_or_the_arrow_keys_read_a_mark(visit):
    page = visit(report("text"), PHONE, has_touch=True)
    to_chart(page)
    page.touchscreen.tap(*centre(marks(page, "nope at 64")))
    expect(seen(page, "output")).to_contain_text("nope at 64: 2.850")
    seen(page, "figure > svg").press("ArrowRight")
    expect(seen(page, "output")).to_contain_text("nope at 128: 3.050")


@SIZES
def test_the_text_report_gives_its_answer_on_the_first_screen(visit, size):
    page = visit(report("text", baseline="alibi"), size)
    summary = page.locator("#summary")
    expect(summary).to_be_in_viewport(ratio=1)
    for part in ("Lower is better", "2.080 (shaw)", "3.468 for bigram"):
        assert part in summary.inner_text()
    assert re.search(r"Better than alibi at 1024: shaw.* Worse .*nope", summary.inner_text())


def test_a_loss_axis_fits_the_rows_that_are_shown_with_the_best_on_top(visit):
    page = visit(report("text"))
    to_chart(page)

    def lowest_tick():
        return float(seen(page, 'figure text[text-anchor="end"]').first.text_content())

    assert lowest_tick() == 2
    top = "([x, y]) => document.elementFromPoint(x, y).getAttribute('aria-label')"
    assert page.evaluate(top, centre(marks(page, "shaw at 256"))).startswith("shaw")
    page.get_by_role("button", name="only nope").click()
    assert lowest_tick() == 3


def test_series_are_told_apart_and_chosen_with_all_none_and_only(visit):
    page = visit(report("wide"))
    looks = seen(page, "figure .series").evaluate_all("""groups => groups.map(group => {
        const { stroke, strokeDasharray } = getComputedStyle(group.querySelector("polyline"));
        return stroke + strokeDasharray })""")
    assert len(set(looks)) == len(looks) == 24
    seen(page, "figure label").first.hover()
    dimmed = "groups => groups.filter(group => getComputedStyle(group).opacity < 1).length"
    assert seen(page, "figure .series").evaluate_all(dimmed) == 23
    page.focus("#score")
    for _ in range(4):
        page.keyboard.press("Tab")
    assert page.evaluate("document.activeElement.type") == "checkbox"
    for button, count in (("none", 0), ("only fox", 1), ("all", 24)):
        page.get_by_role("button", name=button, exact=True).click()
        assert seen(page, "figure .series").count() == seen(page, "input:checked").count() == count


@pytest.mark.needs("pdftotext")
def test_every_task_and_column_is_printed_and_folded_tables_stay_folded(visit):
    rows = [
        row
        for index, task in enumerate(("copy", "recall"))
        for seed in (0, 1)
        for row in made_up_rows(
            [0.1 + 0.4 * index + 0.02 * n + 0.002 * seed for n in range(15)],
            {"task": task, "seed": seed, "label": "a_long_name" * 4},
        )
    ]
    page = visit(html.page(document_of(rows)))

    def printed():
        page.pdf(path="report.pdf", format="A4")
        return subprocess.check_output(["pdftotext", "report.pdf", "-"], text=True)

    text = printed()
    for row in rows:  # the mean, under each of the two scores
        assert row.seed or text.count(f"{row.exact_match + 0.001:.3f}") >= 2
    assert "of each seed" not in text
    seen(page, "summary").first.click()
    assert "exact match of each seed" in printed()


def test_a_phone_has_readable_labels_and_keeps_the_row_names(visit):
    page = visit(report("main"), PHONE)
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    ticks = [text.bounding_box() for text in seen(page, "figure text").all()]
    assert min(box["height"] for box in ticks) >= 12
    assert all(box["x"] >= 0 and box["x"] + box["width"] <= PHONE["width"] for box in ticks)
    table = seen(page, ".scroll").first
    assert table.evaluate("box => { box.scrollLeft = 1e4; return box.scrollLeft }") > 100
    assert table.locator("tbody th").first.bounding_box()["x"] >= 0


def test_a_dark_theme_has_text_and_lines_that_stand_out(visit):
    page = visit(report("wide", highlight="xl"), color_scheme="dark")
    paper, ink, *lines = page.evaluate("""() => {
        const pen = document.createElement("canvas").getContext("2d", {willReadFrequently: true});
        const body = getComputedStyle(document.body);
        const lines = [...document.querySelectorAll("polyline")].map(l => getComputedStyle(l));
        return [body.backgroundColor, body.color, ...lines.map(line => line.stroke)]
            .map(colour => { pen.fillStyle = colour; pen.fillRect(0, 0, 1, 1);
                             return [...pen.getImageData(0, 0, 1, 1).data] }) }""")

    def luminance(colour):  # WCAG's, with its offset for contrast
        weights = zip((0.2126, 0.7152, 0.0722), colour, strict=False)
        return 0.05 + sum(w * ((c / 255 + 0.055) / 1.055) ** 2.4 for w, c in weights)

    assert luminance(ink) / luminance(paper) >= 7
    assert min(map(luminance, lines)) / luminance(paper) >= 3


def test_intervals_are_drawn_when_asked_for_and_where_the_table_says(visit):
    assert not visit(report("text")).locator("polygon").count()
    page = visit(report("text", intervals=True))
    page.get_by_role("button", name="only nope").click()
    (_, top), (_, bottom) = (centre(marks(page, f"nope at {n}")) for n in (1024, 64))
    texts = " ".join(marks(page).evaluate_all("marks => marks.map(mark => mark.ariaLabel)"))
    ends = [float(end) for pair in re.findall(r"\[(\S+), (\S+)\]", texts) for end in pair]
    height = seen(page, "figure polygon").bounding_box()["height"]
    assert height / (bottom - top) * (3.65 - 2.85) == pytest.approx(max(ends) - min(ends), abs=0.03)


def test_a_tiny_negative_difference_has_no_minus(visit):
    rows = [*made_up_rows([1, 0.5], {"encoding": "rope"})]
    rows += made_up_rows([1, 0.4999], {"encoding": "alibi"})
    table = seen(visit(html.page(document_of(rows, baseline="rope"))), "table").nth(1).inner_text()
    assert "alibi" in table and "-0.000" not in table


def test_notes_reach_the_chart_and_a_users_words_stay_text(visit):
    label = "</script><b>x</b> & 'y' {{ z }}"
    note = "told where the separators are"
    rows = made_up_rows([1, 0.5], {"label": label}, note=note, task_label='a"&#b=<i>')
    page = visit(html.page(document_of([*made_up_rows([1], {"task": "addition"}), *rows])))
    page.get_by_role("link", name='a"&#b=<i>').click()
    expect(seen(page, "figure")).to_contain_text(note)
    to_chart(page)
    assert point_at(page, marks(page).last) == f"{label} at 128: 0.500"
    assert label in seen(page, "figure").inner_text() and not page.locator("b, i").count()


def test_a_fine_tuned_model_says_so_in_its_chart_and_its_tables(visit):
    parents = made_up_rows([1, 0])
    children = fine_tuned(made_up_rows([1, 1]), parents, 128, "linear")
    page = visit(html.page(document_of([*parents, *children])))
    page.select_option("#task", "copy, trained at 128")
    for part in (".legend", "table"):
        expect(seen(page, part).first).to_contain_text("fine-tuned from rope under linear")
    expect(seen(page, "figcaption")).to_contain_text(parents[0].run)


def test_the_file_that_a_report_writes_holds_its_figures(visit):
    point = {"step": 1, "length": 64, "examples": 8, "loss": 1, "token_accuracy": 1}
    made_up_folder([1]).validation_path.write_text(json.dumps({**point, "exact_match": 1}) + "\n")
    posx.report()
    page = visit(Path("results/report.html").read_text("utf-8"))
    assert seen(page, "img").evaluate("image => image.naturalWidth") > 0


@pytest.mark.parametrize("scores", [[], [None, None], [1]])
def test_a_report_with_little_in_it_opens(visit, scores):
    rows = made_up_rows(scores) if scores else []
    page = visit(html.page(document_of(rows)))
    assert ("diverged" in page.inner_text("body")) == (None in scores)
    assert marks(page, "rope").count() == (scores == [1])


def several(tasks=("copy", "recall", "reverse"), count=30):
    """Long tables, in which each task has other rows."""
    rows = []
    for place, task in enumerate(tasks):
        for n in range(place, count):
            rows += made_up_rows([1, 1, n / 40], {"task": task, "encoding.base": 2 + n})
    return html.page(document_of(rows))


def settled(page):
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
    return page.evaluate("scrollY")


def test_back_returns_to_the_readers_place_and_another_task_starts_at_its_results(visit):
    page = visit(several(), PHONE)
    link = page.get_by_role("link", name="reverse")
    link.scroll_into_view_if_needed()
    place = settled(page)
    link.click()
    expect(seen(page, "figure h2")).to_be_in_viewport()
    assert settled(page) > place > 0
    page.go_back()
    page.wait_for_function(f"scrollY === {place}")
    page.evaluate("scrollTo(0, document.body.scrollHeight / 2 + 1500)")
    page.select_option("#task", label="recall, trained at 64")
    expect(seen(page, "figure h2")).to_be_in_viewport()


@SIZES
def test_the_lengths_stay_in_sight_above_a_long_table(visit, size):
    page = visit(several(["copy"]), size)
    table = seen(page, "table").first
    table.locator("tbody tr").nth(20).evaluate("row => row.scrollIntoView({block: 'center'})")
    page.mouse.wheel(0, 250)
    page.wait_for_function("document.querySelector('table').getBoundingClientRect().top < 0")
    settled(page)
    on_top = "([x, y]) => document.elementFromPoint(x, y).innerText"
    assert page.evaluate(on_top, centre(table.locator("thead th").nth(1))) == "64*"


def test_the_summary_says_what_is_compared_and_names_every_winner_with_its_note(visit):
    rows = made_up_rows([1, 1], {"encoding": "coupled"}, note="is told the separators")
    for n in range(9):
        rows += made_up_rows([1, 1], {"encoding.base": 2 + n})
    page = visit(html.page(document_of(rows)))
    summary = page.inner_text("#summary")
    assert all(row.label in summary for row in rows) and "more." not in summary
    assert "stays at 0.9 or more up to 128" in summary and "coupled: is told" in summary
    assert "position encoding" in page.inner_text("h1 + p")


def test_up_and_down_keep_the_length(visit):
    rows = made_up_rows([1, 0.2, 0.1]) + made_up_rows([1, 0.6, 0.3], {"encoding": "t5"})[1:]
    page = visit(html.page(document_of(rows)))
    to_chart(page)
    point_at(page, marks(page, "rope at 128"))
    for key, read in [
        ("Up", "t5 at 128"),
        ("Up", "t5 at 128"),
        ("Right", "t5 at 256"),
        ("Down", "rope at 256"),
    ]:
        seen(page, "figure > svg").press(f"Arrow{key}")
        assert seen(page, "output").inner_text().startswith(read)


def test_the_chosen_series_outlast_a_reload_and_a_change_of_score_or_task(visit):
    page = visit(several(count=4))
    page.get_by_role("button", name="only rope(base=4)").click()
    for change in (
        page.reload,
        lambda: page.select_option("#score", "token_accuracy"),
        lambda: page.get_by_role("link", name="recall").click(),
    ):
        change()
        expect(seen(page, "figure label:has(input:checked)")).to_have_text(["rope(base=4)"])
        assert seen(page, "figure .series").count() == 1


def test_a_row_has_one_colour_in_every_task(visit):
    entries = (
        visit(several(count=5))
        .locator("figure label")
        .evaluate_all(
            "all => all.map(label => [label.textContent, label.children[1].style.cssText])"
        )
    )
    assert (
        len(set(map(tuple, entries))) == len(dict(entries)) == len(set(dict(entries).values())) == 6
    )
