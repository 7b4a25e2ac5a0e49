// Elements are built from text nodes alone, so nothing in a record can become markup.

const byId = (id) => document.getElementById(id);
const data = (id) => JSON.parse(byId(id).textContent);
const SHARED = data("shared");

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else if (value !== false && value !== null) node.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child || child === 0) node.append(child);
  return node;
}

const el = (tag, attributes = {}, ...children) => filled(document.createElement(tag), attributes, children);
const shape = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS(byId("blank").namespaceURI, tag), attributes, children);

function replace(node, ...children) {
  node.replaceChildren();
  return filled(node, {}, children);
}

const badge = (verdict) =>
  el("span", { class: `badge ${verdict}` }, el("i", { "aria-hidden": "true" }, SHARED.signs[verdict]), verdict);

const note = (text) => el("p", { class: "quiet" }, text);

const pairs = (rows) =>
  rows.length > 0 && el("dl", {}, rows.map(([name, value]) => [el("dt", {}, name), el("dd", {}, value)]));

function table([header, ...rows]) {
  if (!header) return null;
  const head = el("thead", {}, el("tr", {}, header.map((name) => el("th", { scope: "col" }, name))));
  const body = el("tbody", {}, rows.map((row) => el("tr", {}, row.map((value) => el("td", {}, value)))));
  return el("div", { class: "scroll" }, el("table", {}, head, body));
}
