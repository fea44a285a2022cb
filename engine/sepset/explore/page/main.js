// The state of the page, and the handlers of its mouse and keyboard events. Variables and states are indices.

import { QueryClient, fetchJson } from "./client.js";
import { getElement } from "./dom.js";
import { GraphDrawing } from "./graph.js";
import { SidePanel } from "./panel.js";
import { setUpSearch } from "./search.js";
import { Viewport } from "./view.js";

const LARGE_MODEL_VARIABLES = 150; // above this, off-screen text and animations are disabled
const FADE_DELAY_MS = 400; // before outdated posteriors fade
const BUTTON_ZOOM_FACTOR = 1.4;

class ExplorerApp {
  /** Maps each observed variable to its state or continuous value, in the order of observation. */
  evidence = new Map();
  undoStack = [];
  selection = [];
  summaries = null;
  #fadeTimer = null;

  constructor(model) {
    this.graph = new GraphDrawing(model.svg);
    this.variables = model.variables;
    getElement("view").classList.toggle("large", model.variables.length > LARGE_MODEL_VARIABLES);
    this.viewport = new Viewport(
      getElement("view"),
      this.graph.svg,
      (target) => this.#handleClick(target),
      (area) => this.graph.setTextArea(area),
    );
    const hasProfiles = this.graph.nodeContents.some(({ profile }) => profile);
    this.panel = new SidePanel(model, hasProfiles, this);
    this.posteriorClient = new QueryClient("posteriors", (response) => this.#showPosteriors(response));
    this.separationClient = new QueryClient("separation", (response) => this.#showSeparation(response));
    setUpSearch(
      model.variables,
      (matches) => this.graph.setHighlight("search-match", matches),
      (variable) => this.#selectAndReveal(variable),
    );
    this.#addListeners();
    this.#setEvidence(this.evidence);
    this.panel.showStatus("Computing… The first run after installation takes a few seconds longer.");
  }

  /** Observe a variable. A value of null removes the observation. */
  setObservation(variable, value) {
    if (value === (this.evidence.get(variable) ?? null)) return;
    const evidence = new Map(this.evidence);
    evidence.delete(variable);
    if (value !== null) evidence.set(variable, value);
    this.#commitEvidence(evidence);
  }

  undoEvidence() {
    if (this.undoStack.length) this.#setEvidence(this.undoStack.pop());
  }

  revealVariables(variables) {
    this.viewport.revealBox(this.graph.computeBounds(variables));
  }

  goToVariable(variable) {
    this.#setSelection([variable]);
    this.revealVariables([variable]);
  }

  /** Select and center a variable. An observed selection is replaced, so that it starts no separation query. */
  #selectAndReveal(variable) {
    if (this.evidence.has(this.selection[0])) this.#setSelection([variable]);
    else if (!this.selection.includes(variable)) this.#toggleSelection(variable);
    this.revealVariables([variable]);
  }

  #addListeners() {
    getElement("undo").onclick = () => this.undoEvidence();
    getElement("clear").onclick = () => this.#commitEvidence(new Map());
    getElement("deselect").onclick = () => this.#setSelection([]);
    getElement("zoom-in").onclick = () => this.viewport.applyZoom(BUTTON_ZOOM_FACTOR);
    getElement("zoom-out").onclick = () => this.viewport.applyZoom(1 / BUTTON_ZOOM_FACTOR);
    getElement("fit").onclick = () => this.viewport.fitDrawing();
    getElement("view").onpointerover = ({ target, buttons }) => {
      if (!buttons) this.#highlightIncidentEdges(this.graph.identifyElement(target).variable);
    };
    getElement("view").onpointerleave = () => this.#highlightIncidentEdges(null);
    addEventListener("keydown", (event) => this.#handleKey(event));
  }

  #handleKey(event) {
    if (event.target.matches("input")) return;
    if (event.key === "/") getElement("search").focus();
    else if (event.key === "Escape") this.#setSelection([]);
    else if (event.key === "z" && (event.ctrlKey || event.metaKey)) this.undoEvidence();
    else return;
    event.preventDefault();
  }

  /** While the view is zoomed out, states are not legible, so a click zooms in instead of observing. */
  #handleClick(target) {
    const { variable, state } = this.graph.identifyElement(target);
    if (variable === null) return;
    if (this.viewport.isZoomedOut) this.#selectAndReveal(variable);
    else if (state === null) this.#toggleSelection(variable);
    else this.setObservation(variable, this.evidence.get(variable) === state ? null : state);
  }

  #toggleSelection(variable) {
    if (this.selection.includes(variable)) this.#setSelection(this.selection.filter((index) => index !== variable));
    else if (this.selection.length === 1) this.#setSelection([...this.selection, variable]);
    else this.#setSelection([variable]);
  }

  /** Replace the evidence, as a change that can be undone. */
  #commitEvidence(evidence) {
    this.undoStack.push(this.evidence);
    this.#setEvidence(evidence);
  }

  #setEvidence(evidence) {
    this.evidence = evidence;
    this.graph.showEvidence(evidence);
    this.panel.showEvidence(evidence);
    this.panel.showAlert(null);
    this.panel.showStatus("Computing…");
    getElement("undo").disabled = !this.undoStack.length;
    getElement("clear").disabled = !evidence.size;
    this.#fadeTimer ??= setTimeout(() => document.body.classList.add("waiting"), FADE_DELAY_MS);
    this.posteriorClient.submitQuery([...evidence]);
    this.#setSelection(this.selection);
  }

  #setSelection(selection) {
    this.selection = selection;
    this.graph.setHighlight("selected", selection);
    this.#highlightIncidentEdges(null);
    this.panel.showSelection(selection, this.evidence, this.summaries);
    getElement("deselect").disabled = !selection.length;
    this.separationClient.submitQuery(selection.length === 2 ? [...selection, ...this.evidence.keys()] : null);
    this.#showSeparation(null);
  }

  #highlightIncidentEdges(hoveredVariable) {
    const hoveredName = this.variables[hoveredVariable]?.name ?? "";
    getElement("view").title = this.viewport.isZoomedOut ? hoveredName : "";
    const variables = [hoveredVariable];
    if (this.selection.length === 1) variables.push(this.selection[0]);
    const isIncident = (source, target) => variables.includes(source) || variables.includes(target);
    this.graph.setHighlight("incident", [], isIncident);
  }

  #showPosteriors({ summaries, exact, accuracy, conflict, error }) {
    clearTimeout(this.#fadeTimer);
    this.#fadeTimer = null;
    document.body.classList.remove("waiting");
    this.summaries = summaries;
    this.graph.showSummaries(summaries);
    this.graph.setHighlight("conflict", conflict ?? []);
    this.panel.showEvidence(this.evidence, conflict);
    this.panel.showSelection(this.selection, this.evidence, summaries);
    const alertMessage = conflict ? this.panel.describeConflict(conflict, this.evidence) : error;
    this.panel.showAlert(alertMessage, this.undoStack.length > 0);
    if (!summaries) this.panel.showStatus("No posteriors.");
    else if (exact) this.panel.showStatus(accuracy);
    else this.panel.showStatus(`An exact answer is too costly. ${accuracy}`, true);
    this.#updateBusyState();
  }

  #showSeparation(response) {
    this.graph.showPath(response?.path ?? []);
    if (response?.error) this.panel.showAlert(response.error);
    else this.panel.showSeparation(this.selection, [...this.evidence.keys()], response);
    this.#updateBusyState();
  }

  #updateBusyState() {
    document.body.setAttribute("aria-busy", this.posteriorClient.isBusy || this.separationClient.isBusy);
  }
}

fetchJson("model")
  .then((model) => new ExplorerApp(model))
  .catch((error) => Object.assign(getElement("alert"), { textContent: error.message, hidden: false }));
