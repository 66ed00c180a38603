// The graph: ops from top to bottom in the order in which they ran, inside their modules, with edges in the margin.
const ROW = 26, LANE = 9, MOST_LANES = 10, FIRST_VIEW = 90;
const MARGIN = (MOST_LANES + 3) * LANE;
const fault = report.first_nonfinite || report.first_inaccurate;
const culprit = fault ? fault.row : null;
const CULPRIT = report.first_nonfinite ? "first non-finite" : "first inaccurate";
const groups = [];
const foldedInSearch = new Set();
let chosen = null;
let patterns = [];

// A group is one unbroken run of a module's ops. Groups with nothing but one other group in them are joined.
function nest(first, end, depth, parts) {
  const items = [];
  for (let at = first; at < end; ) {
    const name = parts[at][depth];
    if (name === undefined) {
      items.push({ first: at, end: ++at });
      continue;
    }
    let stop = at;
    while (stop < end && parts[stop][depth] === name) stop++;
    const children = nest(at, stop, depth + 1, parts);
    if (children.length === 1) {
      const [only] = children;
      only.name = only.name === undefined ? name : `${name}.${only.name}`;
      items.push(only);
    } else {
      items.push({ first: at, end: stop, name, children, open: false });
      groups.push(items.at(-1));
    }
    at = stop;
  }
  return items;
}
const tree = nest(0, report.rows.length, 0, report.rows.map((row) => (row.module ? row.module.split(".") : [])));
const fileOf = (row) => row.source.split(/[\\/]/).at(-1);
const titleOf = (row) => `${row.op} in ${row.module || "(model)"}`;
const DTYPES = ["fp32", "fp16", "bf16", "fp8"];

// What a row shows after its name, as pairs of a kind and a text.
function labels(row, at) {
  const isTight = row.forward && row.dtype !== "fp32" && row.forward.headroom !== null && row.forward.headroom < 4;
  const spoilt = [row.forward, ...(fault?.phase === "backward" ? [row.backward, row.weight_gradient] : [])].filter((range) => range && !range.finite);
  const overflows = spoilt.some((range) => !range.inherits && range.headroom !== null && range.headroom < 1);
  return [
    at === culprit && ["bad", CULPRIT],
    [row.dtype, row.dtype],
    row.casts && ["cast", `◆ ${counted(row.casts, "cast")}`],
    row.outside && ["", "outside a graph"],
    isTight && ["bad", `max ${figure(row.forward.largest)}`],
    at !== culprit && (overflows ? ["bad", "overflows too"] : spoilt.some((range) => range.inherits) && ["", "inherits inf or NaN"]),
  ].filter(Boolean);
}

// What a search looks in: each row's own line, and then its details.
const joined = (texts) => texts.join("\n").toLowerCase();
const inLines = report.rows.map((row, at) =>
  joined([titleOf(row), `${row.module}: ${row.op}`, row.reason, fileOf(row), ...labels(row, at).map(([, text]) => text)]));
let inDetails = null;

// A number is whole, so that layers.1 is not layers.10.
function patternOf(word) {
  const escaped = word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
  return new RegExp(`${/^\d/.test(word) ? "(?<!\\d)" : ""}${escaped}${/\d$/.test(word) ? "(?!\\d)" : ""}`, "i");
}

// Which rows the search's words match, and where. A phrase goes first, and a dtype's name means the ops that run in it.
function matching(words) {
  const phrase = patternOf(words.join(" ")), byPhrase = inLines.map((text) => words.length > 1 && phrase.test(text));
  if (byPhrase.includes(true)) return { matches: byPhrase, where: "" };
  const own = words.map((word) => [word, patternOf(word)]);
  const byLine = report.rows.map((row, at) => own.every(([word, pattern]) => (DTYPES.includes(word) ? row.dtype === word : pattern.test(inLines[at]))));
  if (byLine.includes(true) || words.every((word) => DTYPES.includes(word))) return { matches: byLine, where: "" };
  inDetails ??= report.rows.map((row, at) => joined([inLines[at], ...detailsOf(row).flat()]));
  const matches = inDetails.map((text) => own.every(([, pattern]) => pattern.test(text)));
  return { matches, where: matches.includes(true) ? ", in their details" : "" };
}

// Text with the search's words marked. A module's name is spread over its groups, so there a word's parts count too.
function marked(text, kind) {
  const wanted = patterns.filter(({ word }) => kind !== "reason" || !DTYPES.includes(word));
  const parts = wanted.flatMap(({ word, pattern }) => (kind === "name" && !pattern.test(text) ? word.split(".").filter(Boolean).map(patternOf) : [pattern]));
  if (!parts.length) return [text];
  const any = new RegExp(`(${parts.map((part) => part.source).join("|")})`, "i");
  return text.split(any).map((piece, at) => (at % 2 ? make("mark", {}, piece) : piece));
}

// Opens whole levels while they fit, and then the first group of the next as a sample.
function openFirstView() {
  let level = tree, shown = tree.length;
  while ((level = level.filter((item) => item.children)).length) {
    const more = level.reduce((sum, item) => sum + item.children.length, 0);
    if (shown + more > FIRST_VIEW) level = level.filter((item) => item.end - item.first > 8).slice(0, 1);
    for (const item of level) item.open = true;
    level = level.flatMap((item) => item.children);
    shown += level.length;
  }
}

function visible(items, depth, matches, found) {
  for (const item of items) {
    if (matches && !matches.slice(item.first, item.end).includes(true)) continue;
    const open = Boolean(item.children && (matches ? !foldedInSearch.has(item) : item.open));
    found.push({ item, depth, open });
    if (open) visible(item.children, depth + 1, matches, found);
  }
  return found;
}

function line({ item, depth, open }) {
  const row = report.rows[item.first], holds = (at) => at !== null && item.first <= at && at < item.end;
  const cell = (kind, text) => make("span", { class: kind }, ...marked(text, kind));
  const cells = item.children
    ? [cell("name", `${open ? "▾" : "▸"} ${item.name}`), holds(culprit) && !open && tag("bad", CULPRIT), ...totals(report.rows.slice(item.first, item.end))]
    : [
        cell("name", item.name === undefined ? row.op : `${item.name}: ${row.op}`),
        ...labels(row, item.first).map(([kind, text]) => cell(`tag ${kind}`, text)),
        cell("reason", row.reason),
        cell("source", fileOf(row)),
      ];
  const kind = `${item.children ? "group" : "op"}${holds(chosen) && !open ? " chosen" : ""}`, key = `${item.first}-${item.end}`;
  const node = make("div", { class: `item ${kind}`, style: `padding-left: ${MARGIN + 14 * depth}px`, tabindex: -1, "data-roves": "", "data-key": key }, ...cells);
  if (item.children) node.setAttribute("aria-expanded", open);
  function press() {
    if (item.children) setOpen(item, !open);
    else choose(item.first);
    render();
    const again = byId("graph").querySelector(`[data-key="${key}"]`);
    again.focus({ preventScroll: true });
    again.scrollIntoView({ block: "nearest" });
  }
  const lines = () => byId("graph").querySelectorAll(".item");
  return pressable(node, press, {
    ArrowUp: () => node.previousElementSibling,
    ArrowDown: () => node.nextElementSibling,
    ArrowLeft: () => (open ? press() : null),
    ArrowRight: () => (item.children && !open ? press() : null),
    Home: () => lines()[0],
    End: () => [...lines()].at(-1),
  });
}

// A value that only the next node reads goes straight down. Any other takes a lane until its last reader.
function edges(shown) {
  const place = new Map(), readers = new Map(), nodes = [], busy = [];
  shown.forEach(({ item, open }, y) => {
    for (let at = item.first; !open && at < item.end; at++) place.set(at, y);
    if (!open) nodes.push(y);
  });
  for (const [at, y] of place) {
    for (const source of report.rows[at].inputs) {
      const from = place.get(source);
      if (from === undefined || from === y) continue;
      if (!readers.has(from)) readers.set(from, { dtype: report.rows[source].dtype, ends: new Set() });
      readers.get(from).ends.add(y);
    }
  }
  const x = MARGIN - 14, middle = (y) => (y + 0.5) * ROW, svg = draw("svg", { width: MARGIN, height: shown.length * ROW, "aria-hidden": true });
  nodes.forEach((y, index) => {
    if (!readers.has(y)) return;
    const { dtype, ends } = readers.get(y);
    let path = ends.delete(nodes[index + 1]) ? `M${x} ${middle(y)}V${middle(nodes[index + 1])}` : "";
    if (ends.size) {
      let lane = busy.findIndex((until) => until <= y);
      lane = lane < 0 ? Math.min(busy.length, MOST_LANES - 1) : lane;
      busy[lane] = Math.max(busy[lane] || 0, ...ends);
      const left = x - (lane + 1) * LANE - 3;
      path += `M${x} ${middle(y)}H${left + 8}q-8 0 -8 8V${middle(Math.max(...ends)) - 8}`;
      for (const end of ends) path += `M${left} ${middle(end) - 8}q0 8 8 8H${x}`;
    }
    svg.append(draw("path", { class: dtype, d: path }));
  });
  for (const y of nodes) {
    const { item } = shown[y], row = report.rows[item.first];
    if (!item.children && row.casts) svg.append(draw("rect", { class: "cast", x: x - 7, y: middle(y) - 7, width: 14, height: 14, transform: `rotate(45 ${x} ${middle(y)})` }));
    svg.append(item.children ? draw("rect", { x: x - 5, y: middle(y) - 5, width: 10, height: 10, rx: 2 }) : draw("circle", { class: row.dtype, cx: x, cy: middle(y), r: 5 }));
  }
  return svg;
}

function render() {
  const words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  patterns = words.map((word) => ({ word, pattern: patternOf(word) }));
  const { matches, where } = words.length ? matching(words) : {};
  const shown = visible(tree, 0, matches, []), graph = byId("graph");
  byId("count").textContent = matches ? `${matches.filter(Boolean).length} of ${counted(matches.length, "op")}${where}` : "";
  graph.replaceChildren(filled(document.createDocumentFragment(), {}, [...shown.map(line), edges(shown)]));
  (graph.querySelector(".chosen") || graph.querySelector(".item"))?.setAttribute("tabindex", 0);
}

function setOpen(group, open) {
  if (!patterns.length) group.open = open;
  else if (open) foldedInSearch.delete(group);
  else foldedInSearch.add(group);
}

function showChosen() {
  const node = byId("graph").querySelector(".chosen");
  if (!node) return;
  const { top, bottom } = node.getBoundingClientRect();
  if (top < document.querySelector("nav").getBoundingClientRect().bottom || bottom > innerHeight) node.scrollIntoView({ block: "center" });
}

function search() {
  foldedInSearch.clear();
  render();
  const hidden = byId("graph").getBoundingClientRect().top - document.querySelector("nav").getBoundingClientRect().bottom;
  if (!patterns.length) showChosen();
  else if (hidden < 0) scrollBy(0, hidden);
}

function reveal(at) {
  byId("search").value = "";
  choose(at);
  render();
}

function goTo(at) {
  reveal(at);
  const node = byId("graph").querySelector(".chosen");
  node.focus({ preventScroll: true });
  node.scrollIntoView({ block: "center" });
}

function rangeText(range) {
  const share = (value) => (value === null ? "–" : `${figure(100 * value)}%`);
  const sizes = `${figure(range.smallest)} to ${figure(range.largest)}; headroom ${figure(range.headroom)}×; underflow ${share(range.underflow)}`;
  if (range.finite) return `${range.largest ? sizes : "all zero"}; error ${share(range.error)}`;
  const why = range.inherits ? "it only inherits an inf or NaN from another op" : `not finite in ${report.dtype}`;
  return `${range.largest ? sizes : "no finite number other than 0"}; ${why}`;
}

// Pairs of a heading and a text.
function detailsOf(row) {
  return [
    ["runs in", row.dtype],
    [row.casts ? `${counted(row.casts, "cast")} by ampfx` : "what it converts", row.conversions.join("; ")],
    ["reason", row.reason],
    ["outside a graph", row.outside],
    ["forward", row.forward && rangeText(row.forward)],
    ["gradient, with the loss scale", row.backward && rangeText(row.backward)],
    ["its weights' gradient, with the loss scale", row.weight_gradient && rangeText(row.weight_gradient)],
    ["FP8's own error and underflow", row.fp8 && Object.entries(row.fp8).filter(([, share]) => share !== null).map(([name, share]) => `${name.replace("_", " ")} ${figure(100 * share)}%`).join("; ")],
    ["source", shortened(row.source)],
    ["code", row.code],
  ].filter(([, value]) => value);
}

function choose(at) {
  chosen = at;
  for (const group of groups) if (group.first <= at && at < group.end) group.open = true;
  const row = report.rows[at], reads = row.inputs.slice(0, 8).map((source) => titleOf(report.rows[source])).join("; ");
  const entries = [...detailsOf(row), ...(reads ? [["reads", reads]] : [])];
  const cells = entries.flatMap(([name, value]) => [make("dt", {}, name), make("dd", {}, name === "code" ? make("code", {}, value) : value)]);
  byId("details").replaceChildren(make("h2", {}, titleOf(row)), make("dl", {}, ...cells));
}
