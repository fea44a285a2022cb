"""The explorer's page, in headless Chromium."""

import os
from contextlib import ExitStack

import numpy as np
import pytest

import sepset as ss
from benchmarks import workloads
from sepset.explore.session import ExplorerSession
from tests.support.browser import ExplorerPage, serve_model, start_chromium
from tests.support.drawings import SPECIAL_CHARACTER_NAMES, build_hybrid_network

pytestmark = pytest.mark.skipif(os.environ.get("NUMBA_BOUNDSCHECK") == "1", reason="the page has no kernels of its own")

FIND_LAYOUT_ERRORS_SCRIPT = """
const getBox = (element) => element.getBoundingClientRect();
const hasOverlap = (a, b) => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
const containsBox = (a, b) => a.left <= b.left && b.right <= a.right && a.top <= b.top && b.bottom <= a.bottom;
const outlines = [...document.querySelectorAll(".outline")];
const boxes = outlines.map(getBox);
const viewBox = getBox(document.getElementById("view"));
return outlines.filter((outline, index) => {
  const getChildBoxes = (selector) => [...outline.parentNode.querySelectorAll(selector)].map(getBox);
  return !containsBox(viewBox, boxes[index])
    || boxes.slice(0, index).some((box) => hasOverlap(box, boxes[index]))
    || getChildBoxes("text").some((text) => !containsBox(boxes[index], text))
    || getChildBoxes(".label").some((label, row) => hasOverlap(label, getChildBoxes(".figure")[row]));
}).map((outline) => outline.parentNode.textContent);
"""
ENTER_KEY = "\ue007"
CONTROL_KEY = "\ue009"


@pytest.fixture(scope="module")
def driver():
    with start_chromium() as web_driver:
        yield web_driver


@pytest.fixture
def open_page(driver):
    """Yield a function that opens a model's page. A script error or a content security violation fails the test."""
    with ExitStack() as servers:
        yield lambda model, **options: ExplorerPage(
            driver, servers.enter_context(serve_model(model, **options)).url, model
        )
    assert [entry for entry in driver.get_log("browser") if entry["source"] != "network"] == []


def get_highlighted_names(page, class_name):
    return page.get_texts(f".node.{class_name} .name")


def test_observation_updates_every_posterior_and_can_be_undone(open_page):
    model = ss.examples.student()
    page = open_page(model)
    page.observe_state("L", "l0")
    page.observe_state("S", "s1")
    expected = ss.infer(model).marginals({"L": "l0", "S": "s1"})
    assert [float(text[:-1]) for text in page.get_texts(".node .figure")] == pytest.approx(
        100 * expected.flat, abs=0.05
    )
    assert (get_highlighted_names(page, "observed"), page.get_texts("#evidence .link")) == (
        ["S", "L"],
        ["L = l0", "S = s1"],
    )
    page.observe_state("S", "s1")
    assert page.get_percentages("I") == ["86.0%", "14.0%"]
    page.send_keys("#view", CONTROL_KEY, "z")
    assert page.get_percentages("I") == ["27.7%", "72.3%"]
    page.click_element("#clear")
    assert (page.get_percentages("I"), get_highlighted_names(page, "observed")) == (["70.0%", "30.0%"], [])


def test_page_shows_response_to_last_of_rapid_clicks(open_page):
    page = open_page(ss.examples.student())
    click_script = "document.querySelector(selector).dispatchEvent(new MouseEvent('click', {bubbles: true}))"
    selectors = [
        f'{page.get_node_selector(name)} [data-state="{state}"]' for name, state in [("S", 0), ("L", 0), ("S", 1)]
    ]
    page.driver.execute_script(f"for (const selector of arguments) {click_script}", *selectors)
    page.wait_until_idle()
    assert page.get_percentages("I") == ["27.7%", "72.3%"]


def test_separation_updates_with_evidence(open_page):
    page = open_page(ss.examples.student())
    page.select_variables("D", "S")
    assert (page.get_texts(".separation-result"), page.find_elements(".on-path")) == (["D and S are d-separated."], [])
    page.observe_state("L", "l0")
    assert page.get_texts("#separation p")[:3] == [
        "D and S are not d-separated given L.",
        "Active path: D → G ← I → S",
        "The v-structure at G is open, since it leads to L, which is observed.",
    ]
    assert {edge.get_attribute("data-ends") for edge in page.find_elements(".edge.on-path")} == {"0 2", "1 2", "1 3"}
    page.observe_state("I", "i0")
    assert (page.get_texts(".separation-result"), page.find_elements(".on-path")) == (
        ["D and S are d-separated given L and I."],
        [],
    )


def test_impossible_evidence_is_explained_and_undone(open_page):
    page = open_page(ss.examples.asia())
    for name, label in [("tub", "yes"), ("smoke", "yes"), ("either", "no")]:
        page.observe_state(name, label)
    assert "either = no has probability zero once tub = yes is observed" in page.find_element("#alert").text
    assert (get_highlighted_names(page, "conflict"), set(page.get_texts(".node .figure"))) == (["tub", "either"], {""})
    page.click_element("#alert button")
    assert (page.get_percentages("xray"), page.find_element("#alert").is_displayed()) == (["98.0%", "2.0%"], False)


def test_panel_observes_continuous_and_many_state_variables(open_page):
    page = open_page(build_hybrid_network())
    page.select_variables("Reading", "Day")
    page.send_keys("#selection input", "27", ENTER_KEY)
    page.click_element("#state-3-2")
    assert (page.get_texts(".caption"), page.get_percentages("Sensor")) == (
        ["21.79 ± 2.63", "27", "2: 100%"],
        ["14.6%", "85.4%"],
    )


def test_viewport_pans_on_drag_and_zooms_about_pointer(open_page):
    from selenium.webdriver.common.actions.wheel_input import ScrollOrigin

    page = open_page(ss.examples.student())
    track = page.find_element(f"{page.get_node_selector('G')} .track")
    initial_box = page.measure_element(track)
    page.create_action_chain().drag_and_drop_by_offset(track, 60, 40).perform()
    moved_box = page.measure_element(track)
    assert (moved_box - initial_box, get_highlighted_names(page, "observed")) == (pytest.approx([60, 40, 0], abs=1), [])
    page.create_action_chain().scroll_from_origin(ScrollOrigin.from_element(track), 0, -200).perform()
    page.wait_until(lambda: page.measure_element(track)[2] > 1.2 * moved_box[2])
    assert page.measure_element(track)[:2] == pytest.approx(moved_box[:2], abs=2)
    page.click_element("#fit")
    assert page.measure_element(track) == pytest.approx(initial_box, abs=1)


def test_search_reveals_variable_in_large_network(open_page):
    page = open_page(workloads.generate_network(160, 3))
    page.send_keys("#view", "/")
    page.send_keys("#search", "V15")
    assert (
        page.get_texts(".match")
        == get_highlighted_names(page, "search-match")
        == ["v15", *(f"v{index}" for index in range(150, 160))]
    )
    assert not page.find_element(f"{page.get_node_selector('v15')} .name").is_displayed()
    page.send_keys("#search", ENTER_KEY)
    assert page.find_element(f"{page.get_node_selector('v15')} .name").is_displayed()
    page.observe_state("v15", "s1")
    assert page.get_percentages("v15")[:2] == page.get_texts("#selection .figure")[:2] == ["0%", "100%"]


def test_page_escapes_and_fits_special_character_names(open_page):
    parents = [[], *([name] for name in SPECIAL_CHARACTER_NAMES)]
    nodes = [
        ss.CPT(name, [name, 1], np.full([2] * (1 + len(parent_names)), 0.5), parent_names)
        for name, parent_names in zip(SPECIAL_CHARACTER_NAMES, parents, strict=False)
    ]
    page = open_page(ss.BayesianNetwork(nodes), title="<b>x</b>")
    page.observe_state(SPECIAL_CHARACTER_NAMES[0], SPECIAL_CHARACTER_NAMES[0])
    page.select_variables(SPECIAL_CHARACTER_NAMES[1], SPECIAL_CHARACTER_NAMES[3])
    page.send_keys("#search", "<")
    assert page.get_texts(".name") == SPECIAL_CHARACTER_NAMES
    assert page.get_texts("#title, #evidence .link") == ["<b>x</b>", "<b>x</b> = <b>x</b>"]
    assert (page.find_elements("b, img, body script"), page.driver.execute_script(FIND_LAYOUT_ERRORS_SCRIPT)) == (
        [],
        [],
    )


@pytest.mark.parametrize("name", ["student", "alarm", "hepar2"])
def test_initial_view_shows_entire_network_legibly(open_page, request, name):
    if name == "student":
        model = ss.examples.student()
    else:
        request.getfixturevalue("data")  # skips the test without the public networks
        model = workloads.load_network(name)
    page = open_page(model)
    assert page.driver.execute_script(FIND_LAYOUT_ERRORS_SCRIPT) == []
    assert page.find_element(".label").rect["height"] >= 8


def test_page_reports_estimates_and_errors(open_page, monkeypatch):
    def query_posteriors(session, observations, original_query=ExplorerSession.query_posteriors):
        if observations:
            raise ss.TooCostly("No backend can.")
        return original_query(session, observations) | {"exact": False, "accuracy": "An estimate by gibbs."}

    monkeypatch.setattr(ExplorerSession, "query_posteriors", query_posteriors)
    page = open_page(ss.examples.student())
    assert page.find_element("#status.estimate").text == "An exact answer is too costly. An estimate by gibbs."
    page.observe_state("L", "l0")
    assert (page.get_texts("#alert span"), page.get_percentages("I")) == (["No backend can."], ["", ""])
