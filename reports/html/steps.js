// Norms by step: a plot, the differences of the lines that it cannot tell from the reference's, and the values.

const MOST_LINES = 8, MOST_MARKED_STEPS = 40;
const MARKS = ["M0 -4a4 4 0 1 0 .01 0", "M-4 -4h8v8h-8z", "M0 -5l5 9h-10z", "M0 -5l5 5l-5 5l-5 -5z", "M-4 -4l8 8m0 -8l-8 8", "M0 5l5 -9h-10z", "M-5 0h10M0 -5v10", "M5 0l-9 5v-10z"];

// A line has a name, a style, and points that map each step to a value.
const markOf = ({ style }, x, y, ...children) =>
  style != null && svg("path", { class: `line-${style}`, d: MARKS[style], transform: `translate(${x} ${y})` }, children);
const strokeOf = ({ style, isLogged }) => (style == null ? "expected" : `line-${style}${isLogged ? " dotted" : ""}`);

// A line breaks at a step whose value is NaN or infinite.
function finiteRuns({ points }) {
  const runs = [[]];
  for (const [step, value] of points) {
    if (Number.isFinite(value)) runs.at(-1).push([step, value]);
    else runs.push([]);
  }
  return runs.filter((run) => run.length);
}

function linePlot(name, lines, steps, room) {
  const values = lines.flatMap(({ points }) => [...points.values()]).filter(Number.isFinite);
  if (!values.length) return null;
  const ticks = ticksOver(values.reduce((a, b) => Math.min(a, b)), values.reduce((a, b) => Math.max(a, b)));
  const labels = ticks.map((tick) => shown(tick)), [low, high] = [ticks[0], ticks.at(-1)];
  const width = Math.min(room, 560), left = 7 * Math.max(...labels.map((label) => label.length)) + 12, tall = 160;
  const x = (step) => left + 14 + ((width - left - 34) * (step - steps[0])) / (steps.at(-1) - steps[0] || 1);
  const y = (value) => 10 + tall * ((high / 2 - value / 2) / (high / 2 - low / 2));
  const every = Math.ceil(steps.length / Math.floor(width / 50));
  const drawn = [
    ticks.map((tick, i) => [
      svg("line", { class: "grid", x1: left, x2: width, y1: y(tick), y2: y(tick) }),
      svg("text", { class: "tick", x: left - 6, y: y(tick) + 4, "text-anchor": "end" }, labels[i]),
    ]),
    steps.filter((_, i) => i % every === 0).map((step) => svg("text", { x: x(step), y: tall + 28, "text-anchor": "middle" }, `${step}`)),
    svg("text", { x: left - 6, y: tall + 28, "text-anchor": "end" }, "step"),
  ];
  for (const line of lines) {
    const points = [...line.points].filter(([, value]) => Number.isFinite(value));
    const mark = ([step, value]) => markOf(line, x(step), y(value), svg("title", {}, `${line.name}, step ${step}: ${shown(value)}`));
    drawn.push(
      finiteRuns(line).map((run) => svg("polyline", { class: strokeOf(line), points: run.map(([step, value]) => [x(step), y(value)]).join(" ") })),
      steps.length <= MOST_MARKED_STEPS && points.map(mark),
    );
  }
  const nonfinite = new Map(lines.flatMap(({ points }) => [...points].filter(([, value]) => !Number.isFinite(value))));
  drawn.push([...nonfinite].map(([step, value]) => svg("text", { class: "nonfinite", x: x(step), y: 22, "text-anchor": "middle" }, shown(value))));
  const key = (line) => h("li", {},
    svg("svg", { width: 30, height: 12, "aria-hidden": "true" }, svg("line", { class: strokeOf(line), x1: 0, x2: 30, y1: 6, y2: 6 }), markOf(line, 15, 6)),
    line.name);
  return h("figure", { class: "steps" },
    h("figcaption", {}, name),
    svg("svg", { viewBox: `0 0 ${width} ${tall + 34}`, width, role: "img", "aria-label": name }, drawn),
    h("ul", { class: "legend" }, lines.map(key)));
}

const pointsAt = (steps, column) => new Map(steps.filter((step) => step[column] != null).map((step) => [step[0], toNumber(step[column])]));
const isLoggedApart = ([, norm, logged]) => logged != null && logged !== norm;

// Layouts with the same values share a line. The logged norm gets its own where it is not the norm.
function linesOf(series) {
  const alike = [...groupBy(series, ({ steps }) => JSON.stringify(steps)).values()];
  alike.sort((a, b) => b[0].isWrong - a[0].isWrong);
  const lines = alike.slice(0, MOST_LINES).flatMap((members, style) => {
    const { steps, isWrong } = members[0], name = `${isWrong ? "✗ " : ""}${some(members.map(({ label }) => label))}`;
    const logged = steps.some(isLoggedApart) && { name: `${name}, logged`, style, isLogged: true, points: pointsAt(steps, 2) };
    return present([{ name, style, points: pointsAt(steps, 1) }, logged]);
  });
  return { lines: lines.filter(({ points }) => points.size), leftOut: alike.slice(MOST_LINES).flat().length };
}

function differencePlot(lines, reference, steps, room) {
  const values = [reference, ...lines].flatMap(({ points }) => [...points.values()]).filter(Number.isFinite);
  const height = values.reduce((a, b) => Math.max(a, b), -Infinity) - values.reduce((a, b) => Math.min(a, b), Infinity);
  const comparable = ({ points }) => [...points].filter(([step, value]) => Number.isFinite(value - reference.points.get(step)));
  const coincides = (line) => comparable(line).length > 0 &&
    comparable(line).every(([step, value]) => Math.abs(value - reference.points.get(step)) <= Math.max(height / 20, Math.abs(value) * 1e-4));
  const relative = ([step, value]) => [step, value === reference.points.get(step) ? 0 : (value - reference.points.get(step)) / reference.points.get(step)];
  const near = lines.filter(coincides).map((line) => ({ ...line, points: new Map([...line.points].filter(([step]) => reference.points.has(step)).map(relative)) }));
  if (!near.length) return null;
  if (near.every(({ points }) => [...points.values()].every((value) => value === 0 || Number.isNaN(value)))) {
    return h("p", { class: "hint" }, `At every finite step, the norm of ${near.map(({ name }) => name).join("; ")} is exactly that of ${reference.name}.`);
  }
  const zero = { ...reference, points: new Map(steps.map((step) => [step, 0])) };
  return linePlot(`Relative difference from ${reference.name}, of the lines that coincide with it`, [...near, zero], steps, room);
}

function stepTable(series, reference, steps) {
  const byStep = series.map((each) => new Map(each.steps.map((step) => [step[0], step])));
  const cell = (step) => step
    ? h("td", {}, h("span", { class: "value" }, shown(step[1])), isLoggedApart(step) && h("span", { class: "more" }, `logged ${shown(step[2])}`))
    : "–";
  const hasReference = reference.points.size > 0;
  const row = (step) => present([`${step}`, hasReference && shown(reference.points.get(step)), byStep.map((own) => cell(own.get(step)))]);
  return table(present(["step", hasReference && reference.name, series.map(({ label }) => label)]), steps.map(row), { class: "step-values" });
}

// Each series has a label, whether it is wrong, and for each step its number, norm, logged norm and the reference's norm.
function stepsView(series, referenceName, room) {
  const every = series.flatMap(({ steps }) => steps), steps = [...new Set(every.map(([step]) => step))].sort((a, b) => a - b);
  const reference = { name: referenceName, points: pointsAt(every.sort((a, b) => a[0] - b[0]), 3) }, { lines, leftOut } = linesOf(series);
  const isLogged = every.some(([, , logged]) => logged != null);
  const remarks = present([
    isLogged && (every.some(isLoggedApart) ? "The norm is the first rank's. A dotted line is the logged norm of the rank that is furthest from it." : "The logged norm is the norm, on every rank and step."),
    series.some(({ isWrong }) => isWrong) && "✗ marks a case that fails.",
    leftOut > 0 && `The plots leave out ${plural(leftOut, "layout")}, which the table has.`,
  ]);
  return [
    h("div", { class: "plots" },
      linePlot("Norm by step", present([lines, reference.points.size > 0 && reference]), steps, room),
      differencePlot(lines, reference, steps, room)),
    h("p", { class: "hint" }, remarks.join(" ")),
    stepTable(series, reference, steps),
  ];
}
