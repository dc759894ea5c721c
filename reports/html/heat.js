// Parameter × layout, as a heat map. Each layer has a row with its worst cells, which opens to its parameters.

const MOST_OPEN_ROWS = 60, MOST_WORDED_COLUMNS = 8, MOST_UNFOLDED_LAYERS = 24, FEWEST_IN_A_RUN = 4;
const HEAT_CLASSES = new Map([[BITWISE, "same"], [ROUNDED, "near"], [BOUNDED, "near"], [UNKNOWN, "unknown"], [BOTH_WRONG, "apart"], [DIFFERENT, "apart"]]);
const HEAT_GLYPHS = { same: "=", near: "≈", unknown: "·", apart: "✗" };

// Against the reference, the distance is exact. Between two layouts, the figures give the most and the least that it can be.
function heatOf(figure, baseline) {
  const found = agreement(figure, baseline), kind = HEAT_CLASSES.get(found), cell = { found, kind, heat: 0, size: 0, text: HEAT_GLYPHS[kind], words: found };
  if (!figure) return { ...cell, text: "", words: "no gradient was seen" };
  if (figure === baseline) return { ...cell, words: "baseline" };
  if (found === UNKNOWN && figure.value != null) return { ...cell, text: shown(figure.value, 3), words: `not compared; its norm is ${shown(figure.value, 6)}` };
  if (kind === "same" || kind === "unknown") return cell;
  if (found === BOTH_WRONG) return { ...cell, text: found };
  const isExact = !figure.rest || !baseline.rest, apart = figure.offset - baseline.offset;
  if (kind === "near") {
    const size = Math.hypot(apart, figure.rest + baseline.rest), share = size / (figure.bound + baseline.bound);
    const text = `${isExact ? "" : "≤"}${shown(size, 1)}`, words = `${found}, off by ${isExact ? "" : "at most "}${shown(size, 2)}`;
    return Number.isFinite(size) ? { ...cell, size, heat: Math.min(1, Math.max(0, 1 + Math.log10(share) / 3)) || 0, text, words } : cell;
  }
  const least = Math.hypot(apart, figure.rest - baseline.rest), size = Number.isNaN(least) ? Infinity : least, ratio = ratioOf(figure, baseline);
  const wrong = { ...cell, size, heat: Math.min(1, Math.max(0, 1 + Math.log10(size) / 4)) };
  if (figure.copiesDiffer) {
    const by = figure.copiesError == null ? "" : shown(figure.copiesError, 2);
    return { ...wrong, size: Infinity, heat: 1, text: `✗ ${by} copies`.replace("  ", " "), words: `different: copies differ${by && ` by ${by}`}` };
  }
  if (ratio != null) return { ...wrong, text: `✗ ×${ratioText(ratio, 4)}`, words: `different, × ${ratioText(ratio)}` };
  return { ...wrong, text: `✗ ${shown(size, 2)}`, words: `different, off by ${isExact ? "" : "at least "}${shown(size, 2)}` };
}

const gravity = (cell) => (cell.found === UNKNOWN ? -1 : index.agreements.indexOf(cell.found));
const worseOf = (a, b) => ((gravity(b) - gravity(a) || b.size - a.size) > 0 ? b : a);
const hasApart = (cells) => cells.some(({ kind }) => kind === "apart");

function heatRows(set, baseline, when) {
  const columns = set.columns.filter((column, number) => column.params[when] && column !== baseline && (number > 0 || set.shared));
  const rows = set.names[when].map(([layer, name], at) => {
    const theirs = figureOf(baseline.params[when]?.[at]);
    return { layer, name, cells: columns.map((column) => heatOf(figureOf(column.params[when][at]), theirs)) };
  });
  return { columns, rows };
}

const worstOf = (rows) => rows[0].cells.map((_, i) => rows.map(({ cells }) => cells[i]).reduce(worseOf));

// In a large map, neighbouring layers that look alike fold into one row, so that a layer which is unlike them shows.
function runsOf(layers) {
  const looks = (rows) => worstOf(rows).map(({ kind }, i) => [kind, rows.filter(({ cells }) => cells[i].kind === "apart").length]).join();
  const runs = [];
  for (const layer of layers) {
    const key = looks(layer[1]);
    if (runs.at(-1)?.key === key) runs.at(-1).layers.push(layer);
    else runs.push({ key, layers: [layer] });
  }
  return runs.map((run) => run.layers);
}

// Small maps are open. In a large one, the layers that differ are open for as long as that keeps it short.
// A layer's count is of all its parameters, also of those that the reader's choices hide.
function heatTable(columns, rows, everyRow, view) {
  const allOfLayer = groupBy(everyRow, ({ layer }) => layer);
  const isWorded = columns.length <= Math.min(MOST_WORDED_COLUMNS, (innerWidth - 190) / 80), isSmall = rows.length <= MOST_OPEN_ROWS;
  const cellsOf = (cells, what) => cells.map(({ kind, heat, text, words }, i) =>
    h("td", { class: kind, style: `--heat:${heat.toFixed(2)}`, title: `${what} on ${columns[i].label}: ${words}` }, isWorded || !text ? text : HEAT_GLYPHS[kind]));
  const paramRow = ({ name, cells }, label, depth) => h("tr", { class: `depth-${depth}`, "data-param": name },
    h("th", { scope: "row" }, h("button", { type: "button", "aria-pressed": `${name === view.param}` }, label)), cellsOf(cells, name));
  const folded = (label, own, byDefault, depth, inside) => {
    const fold = `layer-${label}`, open = isOpen(fold, byDefault, view);
    const whole = [...new Set(own.map(({ layer }) => layer))].flatMap((layer) => allOfLayer.get(layer)), differing = whole.filter(({ cells }) => hasApart(cells)).length;
    const count = h("span", { class: "count" }, differing ? ` ${grouped(differing)} of ${grouped(whole.length)} differ` : ` ${plural(whole.length, "parameter")}`);
    const button = h("button", { type: "button", "data-fold": fold, "aria-expanded": `${open}` }, label, count);
    return [h("tr", { class: `layer depth-${depth}` }, h("th", { scope: "row" }, button), cellsOf(worstOf(own), `The worst of ${label}`)), open && inside()];
  };
  let room = MOST_OPEN_ROWS;
  const layerRows = ([layer, own], depth) => {
    if (own.length === 1) return paramRow(own[0], own[0].name, depth);
    const byDefault = isSmall || (depth === 0 && hasApart(worstOf(own)) && (room -= own.length) >= 0);
    const shortened = (name) => (name.startsWith(`${layer}.`) ? name.slice(layer.length + 1) : name);
    return folded(layer, own, byDefault, depth, () => own.map((row) => paramRow(row, shortened(row.name), depth + 1)));
  };
  const runRows = (layers) => (isSmall || layers.length < FEWEST_IN_A_RUN
    ? layers.map((layer) => layerRows(layer, 0))
    : folded(`${layers[0][0]} to ${layers.at(-1)[0]}`, layers.flatMap(([, own]) => own), false, 0, () => layers.map((layer) => layerRows(layer, 1))));
  const layers = [...groupBy(rows, ({ layer }) => layer)];
  const bodies = h("tbody", {}, (layers.length > MOST_UNFOLDED_LAYERS ? runsOf(layers) : layers.map((layer) => [layer])).map(runRows));
  const head = ({ entry, label }) => h("th", { scope: "col" }, h("span", {}, entry ? caseLink(entry, label) : label));
  return h("div", { class: "scroll heat-box" },
    h("table", { class: `heat ${isWorded ? "worded" : "dense"}` }, h("thead", {}, h("tr", {}, h("td"), columns.map(head))), bodies));
}

function chosenParameter(columns, row) {
  if (!row) return h("p", { class: "hint" }, "Choose a parameter for its figures in words.");
  const alike = groupBy(columns.keys(), (i) => row.cells[i].words);
  return h("div", { id: "heat-param" }, h("b", {}, row.name),
    h("ul", {}, [...alike].map(([words, members]) => h("li", {}, `${members.map((i) => columns[i].label).join(", ")}: ${words}`))));
}

function heatLegend(baseline) {
  const key = (kind, words) => [h("span", { class: `key ${kind}`, style: "--heat:.5" }, HEAT_GLYPHS[kind]), ` ${words} `];
  return h("p", { class: "terms" }, `Against ${baseline.label}: `,
    key("same", `bitwise: ${index.terms.grades[BITWISE]}.`), key("near", `within bound: ${index.terms.grades[BOUNDED]}.`),
    key("apart", `different. With "copies", ${index.terms.grades["copies differ"]}, by that share of their norm.`), key("unknown", "not compared; a number there is the gradient's norm."),
    "Other numbers are relative errors, or factors after a ×. A stronger colour is a larger error.");
}

function drawHeat(set, baseline, view) {
  const moments = set ? index.gradients.filter((when) => set.names[when].length && baseline.params[when]) : [];
  byId("heat").hidden = !moments.length;
  byId("heat-only").checked = Boolean(view.only);
  if (document.activeElement !== byId("heat-name")) byId("heat-name").value = view.name ?? "";
  if (!moments.length) return;
  const key = (when) => when.split(" ")[1], maps = new Map(moments.map((when) => [key(when), heatRows(set, baseline, when)]));
  const firstApart = [...maps.keys()].find((when) => maps.get(when).rows.some(({ cells }) => hasApart(cells)));
  const when = maps.has(view.when) ? view.when : firstApart ?? [...maps.keys()].at(-1);
  offer(byId("heat-when"), moments.map((each) => [key(each), each]), when);

  const whole = maps.get(when), differing = whole.rows.filter(({ cells }) => hasApart(cells));
  const apart = new Set([...whole.columns.keys()].filter((i) => differing.some(({ cells }) => cells[i].kind === "apart")));
  const kept = (_, i) => !view.only || apart.has(i), columns = whole.columns.filter(kept);
  const sought = (view.name ?? "").trim().toLowerCase();
  const rows = (view.only ? differing : whole.rows).filter(({ name }) => name.toLowerCase().includes(sought)).map((row) => ({ ...row, cells: row.cells.filter(kept) }));
  const summary = differing.length
    ? `${grouped(differing.length)} of ${plural(whole.rows.length, "parameter")} differ${differing.length === 1 ? "s" : ""}, on ${some([...apart].map((i) => whole.columns[i].label))}.`
    : `None of ${plural(whole.rows.length, "parameter")} differs.`;
  const before = byId("heat-view").querySelector(".heat-box"), place = [before?.scrollLeft ?? 0, before?.scrollTop ?? 0];
  replace(byId("heat-view"),
    h("p", { id: "heat-summary" }, summary),
    rows.length ? heatTable(columns, rows, whole.rows, view) : h("p", { class: "hint" }, "No parameter is left by these choices."),
    chosenParameter(whole.columns, whole.rows.find(({ name }) => name === view.param)),
    heatLegend(baseline));
  byId("heat-view").querySelector(".heat-box")?.scrollTo(...place);
}
