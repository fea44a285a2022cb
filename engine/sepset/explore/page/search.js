// Substring search over variable names, which ignores case and accents.

import { createElement, createNote, getElement } from "./dom.js";

const MAX_VISIBLE_MATCHES = 100;

function normalizeText(text) {
  const withoutAccents = text.normalize("NFKD").replace(/[\u0300-\u036f]/g, "");
  return withoutAccents.toLowerCase().trim();
}

/** Return a sort key that puts exact matches first, and then prefix matches. */
function rankMatch(name, query) {
  if (name === query) return 0;
  return name.startsWith(query) ? 1 : 2;
}

/** `onMatches` receives the matching variables as the user types, and `onSelect` the one that the user selects. */
export function setUpSearch(variables, onMatches, onSelect) {
  const input = getElement("search");
  const matchList = getElement("matches");
  const names = variables.map(({ name }) => normalizeText(name));
  let matches = [];
  let activeIndex = 0;

  function updateMatches() {
    const query = normalizeText(input.value);
    matches = [...names.keys()].filter((variable) => names[variable].includes(query));
    matches.sort((left, right) => rankMatch(names[left], query) - rankMatch(names[right], query));
    onMatches(query ? matches : []);
    showMatches(0);
  }

  function showMatches(requestedIndex) {
    const visibleMatches = matches.slice(0, MAX_VISIBLE_MATCHES);
    const omittedCount = matches.length - visibleMatches.length;
    activeIndex = Math.max(Math.min(requestedIndex, visibleMatches.length - 1), 0);
    matchList.replaceChildren(...visibleMatches.map(renderMatch));
    if (!visibleMatches.length) matchList.append(createNote("No variable name matches."));
    if (omittedCount) matchList.append(createNote(`and ${omittedCount} more`));
    matchList.hidden = false;
    matchList.children[activeIndex].scrollIntoView({ block: "nearest" });
  }

  function renderMatch(variable, index) {
    const className = index === activeIndex ? "match current" : "match";
    return createElement("div", { className, onclick: () => selectMatch(variable) }, variables[variable].name);
  }

  function selectMatch(variable) {
    input.value = "";
    getElement("view").focus();
    onSelect(variable);
  }

  input.oninput = updateMatches;
  input.onfocus = updateMatches;
  input.onblur = () => {
    matchList.hidden = true;
    onMatches([]);
  };
  // Keep the focus in the input, so that the list is still open when the click arrives.
  matchList.onmousedown = (event) => event.preventDefault();
  input.onkeydown = (event) => {
    if (event.isComposing) return;
    if (event.key === "ArrowDown") showMatches(activeIndex + 1);
    else if (event.key === "ArrowUp") showMatches(activeIndex - 1);
    else if (event.key === "Enter" && matches.length) selectMatch(matches[activeIndex]);
    else if (event.key === "Escape") getElement("view").focus();
    else return;
    event.preventDefault();
  };
}
