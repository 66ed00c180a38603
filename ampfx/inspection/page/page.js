document.title = byId("title").textContent = `ampfx ${report.kind}: ${report.level}, ${report.dtype}`;
const outside = report.rows.filter((row) => row.outside).length;
filled(byId("totals"), {}, [
  counted(report.rows.length, "op"),
  ...totals(report.rows),
  outside && tag("", `${outside} outside a graph`),
  ...Object.entries(report.rewrites || {}).map(([name, count]) => tag("", `${name} ${count}`)),
]);
filled(byId("summary"), { class: fault ? "bad" : "" }, (report.summary || report.notes).map((text) => make("p", {}, shortened(text))));
filled(byId("memory"), {}, (report.memory_lines || []).map((text, at) => make("p", {}, at ? text : `Memory: ${text}`)));
if (report.kind === "diagnosis") {
  filled(byId("charts"), {}, [chart("forward", "Activations"), chart("backward", `Gradients, at a loss scale of ${report.scale.toLocaleString("en")}`)]);
}
byId("search").oninput = render;
for (const id of ["fold", "unfold"]) {
  byId(id).onclick = () => {
    for (const group of groups) group.open = id === "unfold";
    render();
  };
}
byId("details").textContent = "Choose an op to see its reason and its source line.";
if (culprit === null) {
  openFirstView();
  render();
} else {
  reveal(culprit);
}
