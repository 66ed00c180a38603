"use strict";
// The report's data, and the one way in which it reaches the page: as text nodes, never as markup.
const report = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  for (const child of children) if (child) node.append(child);
  return node;
}
const make = (name, attributes, ...children) => filled(document.createElement(name), attributes, children);
const draw = (name, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", name), attributes, children);
const tag = (kind, text) => make("span", { class: `tag ${kind}` }, text);
// A library's file is named from its package on.
const shortened = (text) => text.replace(/^.*?[\\/](site|dist)-packages[\\/]/, "");
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
function figure(value) {
  if (value === null) return "–";
  if (1e3 <= value && value < 1e6) return Math.round(value).toLocaleString("en");
  return value !== 0 && (value < 1e-3 || value >= 1e6) ? value.toExponential(2) : String(+value.toPrecision(3));
}

// Tags for some rows: how many run in each dtype, and their casts.
function totals(rows) {
  const counts = new Map();
  for (const row of rows) counts.set(row.dtype, (counts.get(row.dtype) || 0) + 1);
  const casts = rows.reduce((sum, row) => sum + row.casts, 0);
  return [...[...counts].sort().map(([dtype, count]) => tag(dtype, `${count} ${dtype}`)), casts && tag("cast", `◆ ${counted(casts, "cast")}`)];
}

// Makes any element work as a button does. `moves` gives, for some more keys, the element that is to get the focus.
function pressable(node, action, moves = {}) {
  node.addEventListener("click", action);
  node.addEventListener("keydown", (event) => {
    const isPress = event.key === "Enter" || event.key === " ";
    if (event.altKey || event.ctrlKey || event.metaKey || !(isPress || event.key in moves)) return;
    event.preventDefault();
    if (isPress) action();
    else moves[event.key]()?.focus();
  });
  return filled(node, { role: "button" }, []);
}

// Makes a container's items one stop for Tab: that which last had the focus. The arrow keys move among them.
function oneTabStop(container) {
  container.addEventListener("focusin", ({ target }) => {
    if (target.tabIndex === 0) return;
    for (const other of container.querySelectorAll("[data-roves][tabindex='0']")) other.tabIndex = -1;
    target.tabIndex = 0;
  });
}
