// The two plots: ratios across layouts, and norms by step.

const ROOTS = { "-1": "1/2", "-0.5": "1/√2", 0: "1", 0.5: "√2", 1: "2" };

function powerLabel(exponent) {
  if (exponent in ROOTS) return ROOTS[exponent];
  const size = Math.abs(exponent);
  const whole = size > 10 ? `2^${size}` : Number.isInteger(size) ? 2 ** size : `√${2 ** (2 * size)}`;
  return exponent < 0 ? `1/${whole}` : whole;
}

// Each point has a label, and marks with a ratio. The scale is logarithmic, so a √n staircase has even steps.
function ratioPlot(points, room) {
  const exponents = points.flatMap(({ marks }) => marks.map(({ ratio }) => Math.log2(ratio))).filter(Number.isFinite);
  const low = Math.min(-0.5, ...exponents.map((e) => Math.floor(2 * e + 1e-3) / 2));
  const high = Math.max(0.5, ...exponents.map((e) => Math.ceil(2 * e - 1e-3) / 2));
  const longest = Math.max(...points.map(({ label }) => label.length));
  const left = Math.max(56, Math.min(points[0].label.length, 40) * 4), top = 30, tall = 190;
  const step = Math.max(26, Math.min(70, (room - left - 10) / points.length));
  const width = left + step * points.length + 10, height = top + tall + 42 + Math.min(longest, 40) * 5;
  const y = (exponent) => top + (tall * (high - exponent)) / (high - low);
  const drawn = [];
  const gap = high - low > 4 ? Math.ceil((high - low) / 7) : 0.5;
  for (let tick = Math.ceil(low / gap) * gap; tick <= high; tick += gap) {
    drawn.push(
      svg("line", { class: tick ? "grid" : "expected", x1: left, x2: width, y1: y(tick), y2: y(tick) }),
      svg("text", { x: left - 6, y: y(tick) + 4, "text-anchor": "end" }, `${powerLabel(tick + 0)}`),
    );
  }
  points.forEach(({ label, marks }, i) => {
    const x = left + step * (i + 0.5), base = top + tall + 34;
    drawn.push(svg("text", { x, y: base, "text-anchor": "end", transform: `rotate(-50 ${x} ${base})` }, label));
    for (const { name, ratio, differs } of marks) {
      const exponent = Math.log2(ratio), kind = differs ? "differs" : "agrees";
      const title = svg("title", {}, `${label}: ${name} is ${shown(ratio, 6)} times one device's`);
      if (!Number.isFinite(exponent)) {
        const words = Number.isNaN(ratio) ? "NaN" : ratio > 0 ? "inf" : shown(ratio, 2);
        drawn.push(svg("text", { class: kind, x, y: ratio <= 0 ? base - 16 : top - 12, "text-anchor": "middle" }, words, title));
      } else if (name === "norm") {
        drawn.push(svg("circle", { class: kind, cx: x, cy: y(exponent), r: 3 }, title));
      } else {
        drawn.push(svg("path", { class: `${kind} hollow`, d: `M${x} ${y(exponent) - 8}l8 8l-8 8l-8 -8z` }, title));
      }
    }
  });
  const name = "Ratio to one device, by layout";
  return h("figure", { class: "ratios" },
    h("figcaption", {}, `${name}: ● norm, ◇ logged norm`),
    h("div", { class: "scroll" }, svg("svg", { width, height, role: "img", "aria-label": name, style: "max-width:none" }, drawn)));
}

// Each series has a label, and for each step its norm and one device's.
function stepPlot(series, room) {
  const expected = series.map(({ steps }) => steps).sort((a, b) => b.length - a.length)[0].map((step) => toNumber(step[1]));
  const lines = series.map((each) => ({ ...each, norms: each.steps.map((step) => toNumber(step[0])) }));
  const values = [...expected, ...lines.flatMap(({ norms }) => norms)].filter(Number.isFinite);
  if (!values.length) return null;
  const margin = (Math.max(...values) - Math.min(...values) || Math.abs(values[0]) || 1) / 10;
  const low = Math.min(...values) - margin, high = Math.max(...values) + margin;
  const width = Math.min(room, 720), left = 60, right = 24, tall = 170;
  const x = (i) => left + 14 + ((width - left - right - 14) * i) / Math.max(1, expected.length - 1);
  const y = (value) => 10 + (tall * (high - value)) / (high - low);
  const finite = (norms) => norms.map((value, i) => [x(i), y(value)]).filter(([, at]) => Number.isFinite(at));
  const drawn = [0, 1, 2, 3].map((i) => low + margin + ((high - low - 2 * margin) * i) / 3).map((value) => [
    svg("line", { class: "grid", x1: left, x2: width, y1: y(value), y2: y(value) }),
    svg("text", { x: left - 6, y: y(value) + 4, "text-anchor": "end" }, shown(value, 4)),
  ]);
  drawn.push(expected.map((_, i) => svg("text", { x: x(i), y: tall + 28, "text-anchor": "middle" }, `${i + 1}`)));
  for (const { label, norms, differs } of lines) {
    const kind = differs ? "differs" : "agrees", points = finite(norms);
    const mark = ([cx, cy]) => differs
      ? svg("path", { class: "differs hollow", d: `M${cx - 4} ${cy - 4}l8 8m0 -8l-8 8` })
      : svg("circle", { class: kind, cx, cy, r: 3 });
    drawn.push(svg("g", {}, svg("title", {}, label), svg("polyline", { class: `${kind} hollow`, points: points.join(" ") }), points.map(mark)));
  }
  drawn.push(svg("polyline", { class: "expected", points: finite(expected).join(" ") }));
  const failing = lines.filter(({ differs }) => differs).map(({ label }) => label);
  const legend = ["dashed: one device", failing.length < lines.length && "● follows it", failing.length && `× departs from it: ${failing.join(", ")}`];
  return h("figure", { class: "steps" },
    h("figcaption", {}, `Norm by step. ${legend.filter(Boolean).join("; ")}`),
    svg("svg", { viewBox: `0 0 ${width} ${tall + 36}`, width, role: "img", "aria-label": "Norm by step" }, drawn));
}
