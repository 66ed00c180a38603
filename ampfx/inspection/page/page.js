document.title = byId("title").textContent = `ampfx ${report.kind} of ${report.model}: ${report.level}, ${report.dtype}`;
const outside = report.rows.filter((row) => row.outside).length;
filled(byId("totals"), {}, [
  counted(report.rows.length, "op"),
  ...totals(report.rows),
  typeof report.fp8_share === "number" && tag("fp8", `${Math.round(100 * report.fp8_share)}% of the matmul work in FP8`),
  outside && tag("", `${outside} outside a graph`),
  ...Object.entries(report.rewrites || {}).map(([name, count]) => tag("", `${name} ${count}`)),
]);

function fixBlock() {
  const code = make("code", {}, report.fix), button = make("button", { "aria-live": "polite" }, "Copy");
  button.onclick = () => {
    getSelection().selectAllChildren(code);
    // A notebook's sandbox refuses navigator.clipboard.
    if (document.execCommand("copy")) button.textContent = "Copied";
  };
  return make("div", { class: "fix" }, make("pre", {}, code), button);
}

function summaryLine(text) {
  if (report.fix && text.endsWith(report.fix)) return make("div", {}, make("p", {}, text.slice(0, -report.fix.length)), fixBlock());
  if (culprit === null || !text.toLowerCase().startsWith(CULPRIT)) return make("p", {}, shortened(text));
  const split = text.indexOf(": ") + 2, link = make("a", { href: "#graph" }, text.slice(split));
  link.onclick = (event) => {
    event.preventDefault();
    goTo(culprit);
  };
  return make("p", {}, text.slice(0, split), link);
}
filled(byId("summary"), { class: fault ? "bad" : "" }, (report.summary || report.notes).map(summaryLine));
filled(byId("memory"), {}, (report.memory_lines || []).map((text, at) => make("p", {}, at ? text : `Memory: ${text}`)));
if (report.kind === "diagnosis") {
  const gradients = `All gradients in the fp32 run, times a loss scale of ${report.scale.toLocaleString("en")}`;
  filled(byId("charts"), {}, [chart("forward", "Activations in the fp32 run"), chart("backward", gradients)]);
}
oneTabStop(byId("graph"));
// Back refills the box after this script has run, and sends no input event.
addEventListener("pageshow", () => setTimeout(() => byId("search").value && search()));
byId("search").oninput = search;
for (const id of ["fold", "unfold"]) {
  byId(id).onclick = () => {
    for (const group of groups) setOpen(group, id === "unfold");
    render();
    showChosen();
  };
}
byId("details").textContent = "Choose an op to see its reason and its source line.";
if (culprit === null) {
  openFirstView();
  render();
} else {
  reveal(culprit);
}
