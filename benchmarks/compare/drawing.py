"""A comparison of graph layout with Graphviz, and the latency of the explorer's page on a large network."""

import html
import re
import shutil
import statistics
import subprocess
from collections.abc import Callable
from functools import partial
from typing import Any

import sepset as ss
from benchmarks import workloads
from benchmarks.compare.harness import ReportJob
from benchmarks.compare.timing import measure_call, print_header, print_row

_NETWORKS = ("child", "alarm", "insurance", "hailfinder", "hepar2", "win95pts", "andes", "pigs", "munin")
_MAX_EDGES_FOR_CROSSINGS = 150  # counting crossings is slow
_PAINT_SCRIPT = "requestAnimationFrame(() => requestAnimationFrame(arguments[0]))"
_FRAME_TIMES_SCRIPT = """
const [isDrag, reportResult] = arguments;
const view = document.getElementById("view");
const times = [];
const buildEventOptions = (offset) => ({ bubbles: true, clientX: 700 + offset, clientY: 400 });
if (isDrag) view.dispatchEvent(new PointerEvent("pointerdown", buildEventOptions(0)));
(function runFrame() {
  if (times.push(performance.now()) > 40) {
    view.dispatchEvent(new PointerEvent("pointerup", buildEventOptions(0)));
    return reportResult(times.slice(1).map((time, frame) => time - times[frame]));
  }
  const wheelEvent = new WheelEvent("wheel", { ...buildEventOptions(0), deltaY: times.length <= 20 ? 60 : -60 });
  view.dispatchEvent(isDrag ? new PointerEvent("pointermove", buildEventOptions(8 * times.length)) : wheelEvent);
  requestAnimationFrame(runFrame);
})();
"""


def _draw_with_dot(model: ss.Model) -> dict[tuple[str, ...], str]:
    """Return the SVG path of each edge, with a C command before each Bézier segment."""
    edge_statements = "".join(f'"{parent}" -> "{child}";' for parent, child in model.graph.edges)
    svg = subprocess.check_output(["dot", "-Tsvg"], input=f"digraph {{{edge_statements}}}", text=True)
    paths = {}
    for title, start, segments in re.findall(r'class="edge">\s*<title>(.*?)</title>\s*<path[^>]* d="(.*?)C(.*?)"', svg):
        paths[tuple(html.unescape(title).split("->"))] = start + re.sub(r"\S+ \S+ \S+", r"C\g<0>", segments)
    return paths


def report_drawing() -> None:
    from tests.support.drawings import ParsedDrawing, count_crossings

    ss.examples.student().draw()  # imports the modules
    print_header("network", "Sepset (s)", "crossings", "dot (s)", "crossings")
    for name in [name for name in workloads.list_network_names() if name in _NETWORKS] or workloads.GENERATED_NETWORKS:
        model = workloads.load_network(name)
        should_count_crossings = len(model.graph.edges) <= _MAX_EDGES_FOR_CROSSINGS
        seconds, picture = measure_call(model.draw, 3)
        sepset_cells = [f"{seconds:.3f}", ParsedDrawing(picture).count_crossings() if should_count_crossings else ""]
        peer_cells = ["", ""]
        if shutil.which("dot"):
            seconds, paths = measure_call(partial(_draw_with_dot, model), 3)
            peer_cells = [f"{seconds:.3f}", count_crossings(paths) if should_count_crossings else ""]
        print_row(name, *sepset_cells, *peer_cells)


def _time_until_painted(driver: Any, action: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    def run_action() -> Any:
        result = action(*arguments)
        driver.execute_async_script(_PAINT_SCRIPT)
        return result

    return measure_call(run_action)


def report_explorer() -> None:
    from tests.support.browser import ExplorerPage, serve_model, start_chromium

    model = workloads.load_network("munin" if "munin" in workloads.list_network_names() else "generated-large")
    ss.infer(model).marginals()  # loads the kernels
    with start_chromium() as driver, serve_model(model, time_limit=5) as server:
        seconds, page = _time_until_painted(driver, ExplorerPage, driver, server.url, model)
        print(f"open, with all posteriors: {seconds:.2f} s")
        search_times = []
        click_times = []
        for name in model.variables[50 :: len(model.variables) // 5]:
            search_times.append(_time_until_painted(driver, page.send_keys, "#search", f"{name}\n")[0])
            click_times.append(_time_until_painted(driver, page.observe_state, name, model.states[name][0])[0])
        for title, times in (("search for a name", search_times), ("observe a state", click_times)):
            print(f"{title}: median {statistics.median(times):.2f} s, longest {max(times):.2f} s")
        for gesture in ("drag", "zoom"):
            times = driver.execute_async_script(_FRAME_TIMES_SCRIPT, gesture == "drag")
            print(f"a frame of a {gesture}: median {statistics.median(times):.0f} ms, longest {max(times):.0f} ms")


BENCHMARKS = {
    "drawing": ReportJob("A network's graph as SVG, beside Graphviz's dot if that is on PATH", report_drawing),
    "exploring": ReportJob("The explorer's page in headless Chromium without a GPU, until painted", report_explorer),
}
