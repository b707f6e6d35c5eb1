// Helpers that create DOM elements. Strings become text nodes or attribute values, and are never parsed as HTML.

// Creates an element, as in h("a.button", {href, onclick}, "text", child, [children]). Null, undefined and false are
// skipped.
export function h(selector, ...content) {
  const [tag, ...classes] = selector.split(".");
  return make(document.createElement(tag), classes, content);
}

export function svg(selector, ...content) {
  const [tag, ...classes] = selector.split(".");
  return make(document.createElementNS("http://www.w3.org/2000/svg", tag), classes, content);
}

export function fill(element, ...children) {
  const fragment = document.createDocumentFragment();
  for (const child of children.flat(Infinity)) {
    if (isPresent(child)) fragment.append(child);
  }
  element.replaceChildren(fragment);
  return element;
}

function make(element, classes, content) {
  element.classList.add(...classes);
  const attributes = content[0]?.constructor === Object ? content.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (!isPresent(value)) continue;
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style")
      Object.assign(element.style, value); // The Content Security Policy forbids style attributes.
    else element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, content);
}

function isPresent(value) {
  return value !== null && value !== undefined && value !== false;
}
