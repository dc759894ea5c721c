// Looks up how two figures agree. Their classes were decided in reports/parity/figures.py.

const [BITWISE, ROUNDED, BOUNDED, UNKNOWN, BOTH_WRONG, DIFFERENT] = index.agreements;

function figureOf(packed) {
  if (!packed) return null;
  const [versus, classes, value, offset, rest, bound, [copiesDiffer, isReference, isMultiple], copiesError] = packed;
  return {
    versus: index.agreements[versus], classes, value: value == null ? null : toNumber(value),
    offset: toNumber(offset), rest: toNumber(rest), bound: toNumber(bound), copiesDiffer, isReference, isMultiple, copiesError,
  };
}

function agreement(one, other) {
  if (!one || !other) return UNKNOWN;
  if (one.isReference || other.isReference) return one.isReference ? other.versus : one.versus;
  if (one.versus === UNKNOWN || other.versus === UNKNOWN) return UNKNOWN;
  return index.levels.find((_, level) => one.classes[level] === other.classes[level]) ?? DIFFERENT;
}

const isApart = (found) => found === DIFFERENT || found === BOTH_WRONG;

// How many times the other figure this one is, or null unless it is a multiple of it.
function ratioOf(one, other) {
  if (!one || !other) return null;
  if (one.value != null && other.value != null) return Object.is(one.value, other.value) ? 1 : one.value / other.value;
  return one.isMultiple && other.isMultiple ? (1 + one.offset) / (1 + other.offset) : null;
}

// The words that follow a figure's value in a table.
function remarksOn(figure, baseline) {
  const found = agreement(figure, baseline), ratio = ratioOf(figure, baseline);
  const showsRatio = ratio != null && (found === DIFFERENT || (figure.value != null && ratio !== 1));
  return present([
    figure === baseline ? "baseline" : found,
    figure.copiesDiffer === 1 && (figure.value == null ? "copies differ" : "ranks differ"),
    showsRatio && `ratio ${ratioText(ratio)}`,
  ]);
}

function figureCell(figure, baseline, showsValue = true) {
  if (!figure) return h("td", {}, "–");
  const found = figure === baseline ? "" : agreement(figure, baseline), [grade, ...more] = remarksOn(figure, baseline);
  return h("td", { class: isApart(found) ? "wrong" : found === BITWISE && "same" },
    showsValue && figure.value != null && h("span", { class: "value", title: shown(figure.value, 17) }, shown(figure.value)),
    h("span", { class: "grade" }, isApart(found) && "✗ ", grade),
    more.map((words) => h("span", { class: "more" }, words)));
}

const gradesIn = (element) => glossary(gradesAmong(all(".grade, .more", element).map((each) => each.textContent)));

// The sets of gradients of one implementation.
async function setsOf(group) {
  const sets = await unpack(`parity-${group}`);
  for (const column of sets.flatMap((set) => set.columns).filter((each) => !("entry" in each))) {
    column.entry = casesOf[group].get(column.id) ?? null;
    column.figures = column.figures?.map(figureOf);
  }
  return sets;
}

const baselineOf = (set, label) => (set.shared && set.columns.find((each) => each.label === label && each.figures)) || set.columns[set.baseline];
const quantitiesOf = (columns) => [...index.quantities.entries()].filter(([i]) => columns.some((column) => column.figures?.[i]));
