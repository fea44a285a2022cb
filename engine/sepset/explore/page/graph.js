// The server's SVG drawing, and the posteriors and highlights that the page shows in it. Variables are indices.

export const EMPTY_SUMMARY = { probabilities: [], percentages: [], profile: "", caption: "" };

export class GraphDrawing {
  #elementsByClass = new Map();

  constructor(svgSource) {
    const svgDocument = new DOMParser().parseFromString(svgSource, "image/svg+xml");
    this.svg = document.adoptNode(svgDocument.documentElement);
    this.nodes = [...this.svg.querySelectorAll(".node")];
    this.boxes = this.nodes.map(getNodeBox);
    this.edges = [...this.svg.querySelectorAll(".edge")].map((element) => ({
      element,
      endpoints: element.dataset.ends.split(" ").map(Number),
    }));
    this.nodeContents = this.nodes.map((node) => ({
      trackWidth: Number(node.querySelector(".track").getAttribute("width")),
      bars: node.querySelectorAll(".bar"),
      percentageLabels: node.querySelectorAll(".figure"),
      profile: node.querySelector(".profile"),
      caption: node.querySelector(".caption"),
    }));
  }

  /** Return the variable and the state that contain an element. Each is null if there is none. */
  identifyElement(element) {
    const nodeElement = element.closest(".node");
    const stateElement = element.closest(".state");
    return {
      variable: nodeElement ? Number(nodeElement.dataset.node) : null,
      state: stateElement ? Number(stateElement.dataset.state) : null,
    };
  }

  /** Show each posterior. Without summaries the nodes are cleared, so they never show results for other evidence. */
  showSummaries(summaries) {
    this.nodeContents.forEach(({ trackWidth, bars, percentageLabels, profile, caption }, variable) => {
      const summary = summaries?.[variable] ?? EMPTY_SUMMARY;
      bars.forEach((bar, state) => {
        const barWidth = trackWidth * (summary.probabilities[state] ?? 0);
        updateAttribute(bar, "width", barWidth.toFixed(1));
        updateText(percentageLabels[state], summary.percentages[state] ?? "");
      });
      if (profile) updateAttribute(profile, "d", summary.profile);
      if (caption) updateText(caption, summary.caption);
    });
  }

  /** Apply a CSS class to exactly these variables, and to the edges whose endpoints satisfy `edgePredicate`. */
  setHighlight(className, variables, edgePredicate = () => false) {
    const edges = this.edges.filter(({ endpoints }) => edgePredicate(...endpoints)).map(({ element }) => element);
    const nodes = variables.map((variable) => this.nodes[variable]);
    this.#assignClass(className, new Set([...edges, ...nodes]));
    // Bundled edges overlap, so move the highlighted ones to the top.
    this.svg.querySelector(".edges").append(...edges, ...this.svg.querySelectorAll(".edge.on-path"));
  }

  showEvidence(evidence) {
    const stateRows = [...evidence].map(([variable, state]) => this.nodeContents[variable].bars[state]?.parentNode);
    this.setHighlight("observed", [...evidence.keys()]);
    this.#assignClass("observed-state", new Set(stateRows.filter(Boolean)));
  }

  showPath(path) {
    const edgeKeys = new Set(path.map((variable, index) => `${variable} ${path[index + 1]}`));
    const isOnPath = (source, target) => edgeKeys.has(`${source} ${target}`) || edgeKeys.has(`${target} ${source}`);
    this.setHighlight("on-path", path, isOnPath);
  }

  /** Return the bounding box of some variables, in SVG coordinates. */
  computeBounds(variables) {
    const boxes = variables.map((variable) => this.boxes[variable]);
    const xValues = boxes.flatMap(({ x, width }) => [x, x + width]);
    const yValues = boxes.flatMap(({ y, height }) => [y, y + height]);
    const x = Math.min(...xValues);
    const y = Math.min(...yValues);
    return { x, y, width: Math.max(...xValues) - x, height: Math.max(...yValues) - y };
  }

  /** Show text only in the nodes that intersect `area`, which may be null. Text makes a large drawing slow. */
  setTextArea(area) {
    const visibleNodes = this.nodes.filter((_, variable) => area && hasOverlap(this.boxes[variable], area));
    this.#assignClass("has-text", new Set(visibleNodes));
  }

  #assignClass(className, elements) {
    for (const element of this.#elementsByClass.get(className) ?? []) {
      if (!elements.has(element)) element.classList.remove(className);
    }
    for (const element of elements) element.classList.add(className);
    this.#elementsByClass.set(className, elements);
  }
}

function getNodeBox(node) {
  const { e: centerX, f: centerY } = node.transform.baseVal.getItem(0).matrix;
  const outline = node.querySelector(".outline");
  const width = Number(outline.getAttribute("width"));
  const height = Number(outline.getAttribute("height"));
  return { x: centerX - width / 2, y: centerY - height / 2, width, height };
}

function hasOverlap({ x, y, width, height }, area) {
  return x < area.x + area.width && area.x < x + width && y < area.y + area.height && area.y < y + height;
}

// In a large network most values do not change, and skipping the write avoids a new layout.
function updateAttribute(element, name, value) {
  if (element.getAttribute(name) !== value) element.setAttribute(name, value);
}

function updateText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}
