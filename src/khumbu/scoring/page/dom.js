// DOM construction and number formatting. Strings are always inserted as text nodes, and never parsed as HTML.

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";

// Set `attributes` on `element`, append `children`, and return it. An `on...` attribute adds an event listener.
// Nested arrays of children are flattened, and falsy children other than 0 are skipped.
function populateElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else element.setAttribute(name, value);
  }
  for (const child of children.flat(3)) {
    if (child || child === 0) element.append(child);
  }
  return element;
}

// Usage: createElement("td.left", { title: "..." }, ...children).
// The attributes are optional, and the default tag is div.
function createElement(selector, ...children) {
  const [tagName, ...classNames] = selector.split(".");
  const element = document.createElement(tagName || "div");
  element.classList.add(...classNames.filter(Boolean));
  const hasAttributes = children[0]?.constructor === Object;
  const attributes = hasAttributes ? children.shift() : {};
  return populateElement(element, attributes, children);
}

function createSvgElement(tagName, attributes, ...children) {
  return populateElement(document.createElementNS(SVG_NAMESPACE, tagName), attributes, children);
}

// Return a bordered panel. If `title` is null, it has no heading.
function createCard(title, ...children) {
  return createElement(".card", title && createElement("h3", title), children);
}

// Each of `columns` is { heading, classes, renderCell }, where `classes` is an optional selector such as ".left".
function createTable(columns, rows, getRowClass = () => "") {
  const headerCells = columns.map(({ heading, classes = "" }) => createElement(`th${classes}`, heading));
  const bodyRows = rows.map((row) => {
    const cells = columns.map(({ classes = "", renderCell }) => createElement(`td${classes}`, renderCell(row)));
    return createElement(`tr.${getRowClass(row)}`, cells);
  });
  const header = createElement("thead", createElement("tr", headerCells));
  return createElement("table", header, createElement("tbody", bodyRows));
}

// Return `value` with `digitCount` decimals, or an empty string if it is null or undefined.
function formatDecimal(value, digitCount = 2) {
  return value == null ? "" : value.toFixed(digitCount);
}

function formatInteger(value) {
  return value.toLocaleString("en");
}

// Return a phrase such as "1 error" or "1,200 errors".
function formatQuantity(value, pluralNoun) {
  const noun = value === 1 ? pluralNoun.replace(/s$/, "") : pluralNoun;
  return `${formatInteger(value)} ${noun}`;
}

// The report data, as written by `write_html_page`.
const report = JSON.parse(document.getElementById("content").textContent);
