// The mismatch of RL rollouts, by output position and by step. The scale is logarithmic, as a fault may dwarf rounding.

function mismatchPlot({ by, labels, lines }, width) {
  const [left, right, top, bottom, height] = [54, width - 14, 30, 170, 206];
  const shown = Object.values(lines).flat().filter((value) => value > 0).map(Math.log10);
  const low = Math.floor(Math.min(...shown, 0));
  const high = Math.max(low + 1, Math.ceil(Math.max(...shown, low)));
  const x = (at) => left + ((right - left) * (at + 0.5)) / labels.length;
  const y = (value) => bottom - ((bottom - top) * (Math.log10(value) - low)) / (high - low);
  const every = Math.ceil((labels.length * 64) / (right - left));
  const series = Object.entries(lines).map(([name, values], order) => {
    const points = values.map((value, at) => value > 0 && { value, at }).filter(Boolean);
    const key = 8 + order * Math.min(100, width / 4);
    return shape("g", { class: `series ${name}` },
      shape("path", { d: `M${key} 10h14 ${points.map(({ value, at }, n) => `${n ? "L" : "M"}${x(at)} ${y(value)}`).join("")}` }),
      label(key + 18, 14, name, "start"),
      points.map(({ value, at }) =>
        shape("circle", { cx: x(at), cy: y(value), r: 3 }, shape("title", {}, `${by} ${labels[at]}: ${name} ${figure(value)}`))));
  });
  return shape("svg", { width, height, role: "img", "aria-label": `Mismatch by ${by}` },
    Array.from({ length: high - low + 1 }, (_, n) => Number(`1e${low + n}`)).map((value) => [
      shape("line", { class: "rule", x1: left, x2: right, y1: y(value), y2: y(value) }),
      label(left - 6, y(value) + 4, value < 0.001 ? value.toExponential(0) : value, "end"),
    ]),
    labels.map((text, at) => at % every === 0 && label(x(at), bottom + 15, text)),
    label((left + right) / 2, height - 4, by),
    series);
}

function drawPlots() {
  const holder = byId("plots");
  if (holder) replace(holder, SHARED.plots.map((plot) => mismatchPlot(plot, Math.min(560, holder.clientWidth))));
}

drawPlots();
addEventListener("resize", drawPlots);
