// DOM helpers. Strings become text nodes, so no variable name or state label is ever parsed as markup.

export function getElement(id) {
  return document.getElementById(id);
}

export function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

export function createNote(text) {
  return createElement("p", { className: "muted" }, text);
}

export function createLink(text, onclick) {
  return createElement("button", { className: "link", onclick }, text);
}
