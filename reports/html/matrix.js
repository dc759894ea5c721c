// The conformance matrix: for each implementation, layouts by norms.

const MOST_OPEN = 3;

function matrixOf(group, entries) {
  const key = (layout, norm) => `${norm} ${layout}`, cells = groupBy(entries, (entry) => key(entry.layout, entry.norm));
  const layouts = new Set(entries.map((entry) => entry.layout)), norms = new Set(entries.map((entry) => entry.norm));
  const columns = index.norms.filter(([norm]) => norms.has(norm));
  const cell = (layout, [norm, title]) => {
    const counts = tally(cells.get(key(layout, norm)) ?? []);
    if (!counts.length) return "";
    const words = `${layout}, ${title}: ${counts.map(([outcome, count]) => `${count} ${outcome}`).join(", ")}`;
    return opener(
      { of: index.groups[group], layout, p: norm },
      { class: counts[0][0], "aria-label": words, title: words },
      counts.map(([outcome, count]) => h("span", { class: outcome }, `${index.glyphs[outcome]}${count}`)),
    );
  };
  const rows = index.layouts.filter((layout) => layouts.has(layout)).map((layout) => [layout, ...columns.map((c) => cell(layout, c))]);
  return table(["layout", ...columns.map(([, title]) => title)], rows, { class: "matrix" });
}

// A matrix is drawn when it is first opened, so that a report of many implementations stays quick.
function drawMatrices(byGroup) {
  const filled = byGroup.map((entries, group) => [group, entries]).filter(([, entries]) => entries.length);
  const blocks = filled.map(([group, entries]) => {
    const summary = h("summary", {}, h("h3", {}, index.groups[group]), " ", h("span", { class: "badges" }, badges(entries)));
    const fold = `matrix-${index.groups[group]}`;
    const block = h("details", { class: "group", "data-fold": fold, open: isOpen(fold, filled.length <= MOST_OPEN) && "" }, summary);
    const draw = () => {
      if (!block.open || block.children.length > 1) return;
      block.append(matrixOf(group, entries));
      if (block.isConnected) completeLinks();
    };
    block.addEventListener("toggle", draw);
    draw();
    return block;
  });
  byId("matrices").replaceChildren(...(blocks.length ? blocks : [h("p", {}, "No case matches the filters.")]));
}
