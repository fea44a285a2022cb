// The side panel: the evidence, the selected variables, separation results, the status and alerts.

import { createElement, createLink, createNote, getElement } from "./dom.js";
import { EMPTY_SUMMARY } from "./graph.js";

const MAX_LIST_ITEMS = 8;

export class SidePanel {
  /** `actions` provides setObservation, undoEvidence, revealVariables and goToVariable. */
  constructor(model, hasProfiles, actions) {
    this.model = model;
    this.hasProfiles = hasProfiles;
    this.actions = actions;
    this.separationTerm = model.undirectedEdges.length ? "separated" : "d-separated";
    document.title = `${model.title} · Sepset`;
    getElement("title").textContent = model.title;
    const edgeCount = model.directedEdges.length + model.undirectedEdges.length;
    const variableText = formatCount(model.variables.length, "variable");
    getElement("size").textContent = `${variableText}, ${formatCount(edgeCount, "edge")}`;
  }

  showEvidence(evidence, conflict = []) {
    const rows = [...evidence].map(([variable, value]) => {
      const ariaLabel = `Remove the observation of ${this.#getName(variable)}`;
      const removeButton = createElement("button", { className: "remove", ariaLabel }, "×");
      removeButton.onclick = () => this.actions.setObservation(variable, null);
      const link = createLink(this.#formatObservation(variable, value), () => this.actions.revealVariables([variable]));
      const className = conflict.includes(variable) ? "observation conflict" : "observation";
      return createElement("div", { className }, link, removeButton);
    });
    const hints = [createNote("Click a state to observe it, and again to remove the observation.")];
    if (this.hasProfiles) hints.push(createNote("For a variable with a curve, click it and enter its value below."));
    replaceContent("evidence", rows.length ? rows : hints);
  }

  /** Return the message for observations whose joint probability is zero. */
  describeConflict(conflict, evidence) {
    const observations = conflict.map((variable) => this.#formatObservation(variable, evidence.get(variable)));
    const lastObservation = observations.pop();
    if (!lastObservation) return "This model gives every assignment weight zero, so it has no posteriors.";
    const verb = observations.length > 1 ? "are" : "is";
    const condition = observations.length ? `once ${formatList(observations)} ${verb} observed` : "in this model";
    return `This evidence is impossible: ${lastObservation} has probability zero ${condition}.`;
  }

  showAlert(message, canUndo) {
    const children = [createElement("span", {}, message ?? "")];
    if (canUndo) children.push(createElement("button", { onclick: () => this.actions.undoEvidence() }, "Undo"));
    getElement("alert").replaceChildren(...children);
    getElement("alert").hidden = !message;
  }

  showStatus(text, isEstimate = false) {
    Object.assign(getElement("status"), { textContent: text, className: isEstimate ? "estimate" : "" });
  }

  showSeparation(selection, observedVariables, response) {
    if (response) {
      replaceContent("separation", this.#renderSeparation(selection, observedVariables, response));
      return;
    }
    const hints = [
      `Click the names of two variables, to see whether they are ${this.separationTerm} given the observed ones.`,
      "Now click the name of a second variable.",
      "Looking for a path…",
    ];
    replaceContent("separation", [createNote(hints[selection.length])]);
  }

  showSelection(selection, evidence, summaries) {
    const sections = selection.map((variable) =>
      this.#renderDetails(variable, evidence.get(variable), summaries?.[variable] ?? EMPTY_SUMMARY),
    );
    replaceContent("selection", sections);
  }

  #renderSeparation(selection, observedVariables, { path, text, reasons }) {
    const subject = selection.map((variable) => this.#getName(variable)).join(" and ");
    const predicate = path.length ? `not ${this.separationTerm}` : this.separationTerm;
    const observedNames = observedVariables.map((variable) => this.#getName(variable));
    const condition = observedNames.length ? ` given ${formatList(observedNames)}` : "";
    const className = path.length ? "separation-result connected" : "separation-result separated";
    const result = createElement("p", { className }, `${subject} are ${predicate}${condition}.`);
    const observedEndpoint = selection.find((variable) => observedVariables.includes(variable));
    if (observedEndpoint !== undefined) {
      return [result, createNote(`${this.#getName(observedEndpoint)} is observed, so nothing can change it.`)];
    }
    if (!path.length) return [result, createNote("No path is active, so they are independent for any parameters.")];
    const pathLink = createLink(text, () => this.actions.revealVariables(path));
    return [result, createElement("p", {}, "Active path: ", pathLink), ...reasons.map(createNote)];
  }

  #renderDetails(variable, value, summary) {
    const { name, states } = this.model.variables[variable];
    const titleLink = createLink(name, () => this.actions.revealVariables([variable]));
    const children = [createElement("h2", {}, titleLink)];
    if (states.length) {
      const rows = states.map((_, state) => this.#renderStateRow(variable, state, value === state, summary));
      children.push(createElement("div", { className: "states" }, ...rows));
    } else {
      children.push(createElement("p", {}, summary.caption), this.#renderValueForm(variable, value));
    }
    return createElement("section", {}, ...children, ...this.#renderAdjacentVariables(variable));
  }

  #renderStateRow(variable, state, isObserved, { probabilities, percentages }) {
    const label = createElement("span", {}, this.model.variables[variable].states[state]);
    const percentage = createElement("span", { className: "figure" }, percentages[state] ?? "");
    const row = createElement("button", { id: `state-${variable}-${state}`, className: "state" }, label, percentage);
    row.setAttribute("aria-pressed", isObserved);
    row.style.setProperty("--probability", `${100 * (probabilities[state] ?? 0)}%`);
    row.onclick = () => this.actions.setObservation(variable, isObserved ? null : state);
    return row;
  }

  #renderValueForm(variable, value) {
    const id = `number-${variable}`;
    const pendingText = getElement(id) === document.activeElement ? getElement(id).value : null;
    const properties = { id, type: "number", step: "any", value: pendingText ?? value ?? "", ariaLabel: "Value" };
    const input = createElement("input", properties);
    const form = createElement("form", {}, input, createElement("button", {}, "Observe"));
    form.onsubmit = (event) => {
      event.preventDefault();
      this.actions.setObservation(variable, input.value === "" ? null : input.valueAsNumber);
    };
    return form;
  }

  #renderAdjacentVariables(variable) {
    const { directedEdges, undirectedEdges } = this.model;
    const findOpposites = (edges, endIndex) =>
      edges.filter((edge) => edge[endIndex] === variable).map((edge) => edge[1 - endIndex]);
    const groups = {
      Parents: findOpposites(directedEdges, 1),
      Children: findOpposites(directedEdges, 0),
      Neighbors: [...findOpposites(undirectedEdges, 0), ...findOpposites(undirectedEdges, 1)],
    };
    const renderLink = (member) => createLink(this.#getName(member), () => this.actions.goToVariable(member));
    const className = "muted adjacent-variables";
    return Object.entries(groups)
      .filter(([, members]) => members.length)
      .map(([title, members]) => createElement("p", { className }, `${title}:`, ...members.map(renderLink)));
  }

  #getName(variable) {
    return this.model.variables[variable].name;
  }

  #formatObservation(variable, value) {
    const { name, states } = this.model.variables[variable];
    return `${name} = ${states.length ? states[value] : value}`;
  }
}

/** Replace the children of an element, and restore the keyboard focus and the scroll positions of its lists. */
function replaceContent(id, children) {
  const container = getElement(id);
  const focusedId = document.activeElement.id;
  const getLists = () => [...container.querySelectorAll(".states")];
  const scrollPositions = new Map(getLists().map((list) => [list.firstChild.id, list.scrollTop]));
  container.replaceChildren(...children);
  for (const list of getLists()) list.scrollTop = scrollPositions.get(list.firstChild.id) ?? 0;
  if (focusedId) getElement(focusedId)?.focus({ preventScroll: true });
}

function formatCount(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}

function formatList(items) {
  const omittedCount = items.length - MAX_LIST_ITEMS;
  const visibleItems = omittedCount > 1 ? [...items.slice(0, MAX_LIST_ITEMS), `${omittedCount} more`] : items;
  return new Intl.ListFormat("en-GB").format(visibleItems);
}
