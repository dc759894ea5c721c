// Cross-placement parity: one implementation and one set of logical gradients at a time.

const isDifferent = (row) => Object.values(row.cells).some(([, , differs]) => differs);
const countDifferent = (set) => set.rows.filter(isDifferent).length;

function parityView(group, set) {
  const room = byId("parity-view").clientWidth, names = Object.keys(index.columns);
  const entryOf = (row) => casesOf[group].get(row.id);
  const measured = set.rows.filter((row) => row.cells.norm);
  const mark = (row, name, title) => {
    const [value, , differs] = row.cells[name], expected = toNumber(set.norm);
    const ratio = Object.is(toNumber(value), expected) ? 1 : toNumber(value) / expected;
    return value == null ? [] : [{ name: title, ratio, differs }];
  };
  const points = measured.map((row) => ({ label: row.placement, marks: [...mark(row, "norm", "norm"), ...mark(row, "logged", "logged norm")] }));
  const series = measured.filter((row) => row.steps.length).map((row) => ({ label: row.placement, steps: row.steps, differs: row.departs }));
  const cell = (name, [value, grade, differs]) =>
    h("td", { class: differs && "wrong" },
      differs && "✗ ", shown(value, name === "grads" ? 2 : 9), " ", h("span", { class: "grade" }, grade));
  const rows = set.rows.map((row) => [
    opener({ of: index.groups[group], case: row.id }, {}, row.placement),
    ...(row.cells.norm ? names.map((name) => cell(name, row.cells[name])) : [h("td", { colspan: names.length }, statusBadge(entryOf(row)))]),
  ]);
  const oneDevice = ["one device", shown(set.norm, 9), shown(set.norm, 9), shown(set.coefficient, 9), "–"];
  return h("div", {},
    points.length > 0 && ratioPlot(points, room),
    series.length > 0 && stepPlot(series, room),
    table(["layout", ...Object.values(index.columns)], [oneDevice, ...rows]));
}

// Offers the choices, and keeps the current one if it is still among them.
function offer(select, choices, fallback, keep) {
  const current = select.value;
  select.replaceChildren(...choices.map(([value, text]) => h("option", { value }, text)));
  select.value = keep && choices.some(([value]) => value === current) ? current : fallback;
}

let parityTurn = 0;

// Starts on the set that differs most. A set is shown whole if any of its rows matches the filters.
async function drawParity(byGroup, keepChoice) {
  const turn = ++parityTurn, matches = matcher(filters());
  const compares = (entry) => /^(parity|trained)\//.test(entry.id);
  const groups = [...byGroup.keys()].filter((group) => byGroup[group].some(compares));
  const failing = groups.find((group) => byGroup[group].some((entry) => compares(entry) && entry.status === "fail"));
  offer(byId("parity-impl"), groups.map((group) => [`${group}`, index.groups[group]]), `${failing ?? groups[0]}`, keepChoice);
  const group = Number(byId("parity-impl").value);
  const all = groups.length ? await unpack(`parity-${group}`) : [];
  if (turn !== parityTurn) return;
  const sets = all.filter((set) => set.rows.some((row) => matches(casesOf[group].get(row.id))));
  byId("parity-choice").hidden = !sets.length;
  if (!sets.length) return byId("parity-view").replaceChildren(h("p", {}, "No parity case is in this selection."));
  const worst = sets.reduce((best, set) => (countDifferent(set) > countDifferent(best) ? set : best));
  const title = (set) => set.title + (countDifferent(set) ? ` (✗ ${countDifferent(set)} different)` : "");
  offer(byId("parity-set"), sets.map((set) => [set.title, title(set)]), worst.title, keepChoice);
  byId("parity-view").replaceChildren(parityView(group, sets.find((set) => set.title === byId("parity-set").value)));
}
