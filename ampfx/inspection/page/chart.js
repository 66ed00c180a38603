// A bar for each layer, from the smallest to the largest magnitude in it, against the limits of the half type.
// A layer's gradients are those of its results and of its weights.
function layers(phase) {
  const found = new Map();
  report.rows.forEach((row, at) => {
    const key = `${row.dtype} ${row.module}`, isCulprit = at === culprit && fault.phase === phase;
    const ranges = [row[phase], phase === "backward" && row.weight_gradient].filter((range) => range?.largest);
    if (!ranges.length && !isCulprit) return;  // All of the culprit's numbers may be inf or NaN.
    if (!found.has(key)) found.set(key, { row, at, low: Infinity, high: 0 });
    const layer = found.get(key);
    layer.isCulprit ||= isCulprit;
    for (const range of ranges) {
      if (range.largest > layer.high) Object.assign(layer, { at, high: range.largest });
      layer.low = Math.min(layer.low, range.smallest);
    }
  });
  return [...found.values()];
}

function chart(phase, title) {
  const bars = layers(phase), { limits } = report;
  if (!bars.length) return null;
  // The culprit is named above the plot, where no limit's label can be.
  const index = bars.findIndex((bar) => bar.isCulprit);
  const [width, height, left, top, bottom] = [640, 210, 40, index < 0 ? 8 : 20, 8], log = Math.log10;
  // bf16's limits are too far away to draw. They are named at the edge.
  const high = Math.ceil(Math.max(5, ...bars.map((bar) => log(bar.high))) + 0.3);
  const low = Math.floor(Math.max(-14, Math.min(-8, ...bars.map((bar) => log(bar.low)))));
  const y = (power) => top + ((height - top - bottom) * (high - Math.min(high, Math.max(low, power)))) / (high - low);
  const svg = draw("svg", { viewBox: `0 0 ${width} ${height}`, role: "group", "aria-label": title });
  const step = Math.ceil((high - low) / 8), pitch = (width - left) / bars.length;
  for (let power = Math.ceil(low / step) * step; power <= high; power += step) {
    svg.append(draw("line", { class: "grid", x1: left, x2: width, y1: y(power), y2: y(power) }), draw("text", { x: left - 5, y: y(power) + 4, "text-anchor": "end" }, power ? `1e${power}` : "1"));
  }
  const HINT = "Layers in the order in which they ran. Choose one to find it.", caption = make("figcaption", {}, HINT);
  const shapes = bars.map((bar, index) => {
    const kind = bar.isCulprit || (bar.row.dtype !== "fp32" && bar.high > limits.largest) ? "bad" : bar.row.dtype;
    const thick = Math.min(pitch * 0.8, 18), x = left + pitch * (index + 0.5);
    const [from, to] = bar.high ? [y(log(bar.high)), y(log(bar.low))] : [top, height - bottom];
    const name = `${bar.row.module || "(model)"}, ${bar.row.dtype}: ${bar.high ? `${figure(bar.low)} to ${figure(bar.high)}` : "no finite number"}`;
    const shape = draw("rect", { class: kind, x: x - thick / 2, y: from, width: thick, height: Math.max(2, to - from), tabindex: index ? -1 : 0, "data-roves": "", "aria-label": name }, draw("title", {}, name));
    for (const [kind, text] of [["focus", name], ["mouseenter", name], ["blur", HINT], ["mouseleave", HINT]]) {
      shape.addEventListener(kind, () => (caption.textContent = text));
    }
    const moves = { ArrowLeft: () => shapes[index - 1], ArrowRight: () => shapes[index + 1], Home: () => shapes[0], End: () => shapes.at(-1) };
    return svg.appendChild(pressable(shape, () => goTo(bar.isCulprit ? culprit : bar.at), moves));
  });
  if (index >= 0) {
    const x = left + pitch * (index + 0.5);
    svg.insertBefore(draw("line", { class: "culprit", x1: x, x2: x, y1: top, y2: height - bottom }), shapes[0]);
    const label = `${CULPRIT}: ${fault.op} in ${fault.module || "(model)"}`;
    const reach = Math.min(width / 2, 3.6 * label.length); // About half of its width, which has no measure before it is shown.
    const link = draw("text", { class: "bad", x: Math.max(reach, Math.min(width - reach, x)), y: top - 6, "text-anchor": "middle", tabindex: 0 }, label);
    svg.append(filled(pressable(link, () => goTo(culprit)), { role: "link" }, []));
  }
  const lines = [["largest", "overflows above"], ["smallest_normal", "loses digits below"], ["smallest", "is zero below"]];
  for (const [key, meaning] of report.dtype === "fp16" ? lines : [lines[0], lines[2]]) {
    const power = log(limits[key]), text = `${report.dtype} ${meaning} ${figure(limits[key])}`;
    if (low <= power && power <= high) svg.append(draw("line", { class: "limit", x1: left, x2: width, y1: y(power), y2: y(power) }));
    svg.append(draw("text", { x: left + 4, y: Math.max(top + 10, y(power) - 4) }, text));
  }
  const whole = make("figure", {}, make("h2", {}, title), svg, caption);
  oneTabStop(whole);  // Chromium would make an svg with a listener for the focus a stop itself.
  return whole;
}
