// Axes, and the plot of ratios across layouts.

// Round values that cover a range, each with a label that no other has.
function ticksOver(low, high) {
  if (!(high - low > Math.abs(high) * 1e-6)) [low, high] = [low - (Math.abs(low) || 1) / 100, high + (Math.abs(high) || 1) / 100];
  const rough = high / 4 - low / 4, unit = 10 ** Math.floor(Math.log10(rough));
  const gap = unit * [1, 2, 5, 10].find((multiple) => multiple * unit >= rough * 0.999);
  const first = Math.floor(low / gap), count = Math.ceil(high / gap) - first + 1;
  const ticks = Array.from({ length: count <= 12 ? count : 0 }, (_, i) => (first + i) * gap).filter(Number.isFinite);
  return ticks.length > 1 ? ticks : [low, high];
}

const ROOTS = { "-1": "1/2", "-0.5": "1/√2", 0: "1", 0.5: "√2", 1: "2" };

function powerLabel(exponent) {
  if (exponent in ROOTS) return ROOTS[exponent];
  const size = Math.abs(exponent);
  const whole = size > 10 ? `2^${size}` : Number.isInteger(size) ? 2 ** size : `√${2 ** (2 * size)}`;
  return exponent < 0 ? `1/${whole}` : `${whole}`;
}

// Each row has a label, and marks with a ratio. The scale is logarithmic, so a √n staircase has even steps.
function ratioPlot(rows, baseline, room) {
  const exponents = rows.flatMap(({ marks }) => marks.map(({ ratio }) => Math.log2(ratio))).filter(Number.isFinite);
  const low = Math.min(-0.5, ...exponents.map((e) => Math.floor(2 * e + 1e-3) / 2));
  const high = Math.max(0.5, ...exponents.map((e) => Math.ceil(2 * e - 1e-3) / 2));
  const width = Math.min(room, 720), letters = Math.floor(width / 16), line = 20, top = 20;
  const cut = (label) => (label.length > letters ? `${label.slice(0, letters / 2)}…${label.slice(1 - letters / 2)}` : label);
  const left = 7 * Math.max(...rows.map(({ label }) => cut(label).length)) + 20, height = top + line * rows.length + 4;
  const x = (exponent) => left + ((width - left - 44) * (exponent - low)) / (high - low);
  const fitting = Math.max(2, Math.floor((width - left - 44) / 48)), gap = (high - low) / 0.5 <= fitting ? 0.5 : Math.ceil((high - low) / fitting);
  const drawn = [];
  for (let tick = Math.ceil(low / gap) * gap; tick <= high; tick += gap) {
    drawn.push(
      svg("line", { class: tick ? "grid" : "expected", x1: x(tick), x2: x(tick), y1: top - 4, y2: height }),
      svg("text", { class: "tick", x: x(tick), y: 11, "text-anchor": "middle" }, powerLabel(tick + 0)),
    );
  }
  rows.forEach(({ label, marks }, i) => {
    const y = top + line * (i + 0.5);
    drawn.push(svg("text", { x: left - 16, y: y + 4, "text-anchor": "end" }, cut(label), svg("title", {}, label)));
    for (const { name, ratio, differs } of marks) {
      const exponent = Math.log2(ratio), kind = differs ? "differs" : "agrees";
      const title = svg("title", {}, `${label}: the ${name} is ${ratioText(ratio)} times that of ${baseline}`);
      if (!Number.isFinite(exponent)) drawn.push(svg("text", { class: kind, x: width, y: y + 4, "text-anchor": "end" }, shown(ratio, 2), title));
      else if (name === "norm") drawn.push(svg("circle", { class: kind, cx: x(exponent), cy: y, r: 3 }, title));
      else drawn.push(svg("path", { class: `${kind} hollow`, d: `M${x(exponent)} ${y - 8}l8 8l-8 8l-8 -8z` }, title));
    }
  });
  const name = `Ratio to ${baseline}`;
  return h("figure", { class: "ratios" },
    h("figcaption", {}, `${name}: ● norm, ◇ logged norm`),
    svg("svg", { viewBox: `0 0 ${width} ${height}`, width, role: "img", "aria-label": name }, drawn));
}
